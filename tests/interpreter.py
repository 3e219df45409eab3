"""Makes Triton's interpreter stricter, and its arithmetic closer to a GPU's."""


def behave_like_a_gpu():
    pass
