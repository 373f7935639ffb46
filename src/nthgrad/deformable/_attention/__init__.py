"""Multi-scale deformable attention."""

from nthgrad.deformable._attention import cpu, portable, standard, triton  # noqa: F401, they register themselves
