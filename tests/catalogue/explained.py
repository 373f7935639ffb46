REFUSED = ()


def derivative(*a):
    return False


def change(*a):
    return False
