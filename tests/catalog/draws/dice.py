"""What the draws share. `Dice` makes every choice, so hypothesis or a plain seed can be behind it."""

from tests.catalog.case import Case

DRAWS = {}


class Dice:
    def __init__(self, random):
        self.random = random

    def pick(self, *choices):
        return choices[self.random.randrange(len(choices))]

    def int(self, low, high):
        return self.pick(*range(low, high + 1))

    def chance(self, percent):
        return self.random.randrange(100) >= 100 - percent

    def shape(self, least, most=None, low=1, high=5):
        return [self.int(low, high) for _ in range(self.int(least, least if most is None else most))]

    def batch(self):
        return [] if self.chance(20) else [self.pick(2, 3, 1)]

    def per_axis(self, axes, low, high):
        return self.shape(axes, low=low, high=high) if self.chance(50) else self.int(low, high)

    def some(self, **options):
        """Each of these params, or not. A tuple lists choices."""
        chosen = {name: value for name, value in options.items() if self.chance(40)}
        return {name: self.pick(*value) if isinstance(value, tuple) else value for name, value in chosen.items()}

    def subset(self, *items):
        return tuple(item for item in items if self.chance(50))


def draws(pattern):
    def register(function):
        DRAWS[pattern] = function
        return function

    return register


def axes_of(name):
    return int(name[-2])


def sized(name, dice, sizes, params, shapes, **more):
    """A case with params that follow from the input, which a lazy layer lacks and any other may leave out."""
    sizes = {} if name.startswith("Lazy") else sizes
    return Case(name, sizes | params, shapes, left_out=tuple(sizes) if dice.chance(30) else (), **more)


def image(name, dice, channels=None):
    return [*dice.batch(), channels or dice.int(1, 3), *dice.shape(axes_of(name), high=12 - 2 * axes_of(name))]


BOTH = (True, False)


def weight_norm(dice):
    return {"weight_norm": True} | dice.some(weight_norm_dim=(1, 2, None, -1, -2)) if dice.chance(30) else {}


def broadcastable(dice, shape):
    return [1 if dice.chance(15) else size for size in shape[dice.pick(0, 0, 0, 1, 4) :]]
