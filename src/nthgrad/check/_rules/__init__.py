"""What an operator owes beyond right slopes, and the likely cause of a wrong one."""
