"""Small scenarios that several test files build on."""


def model(prior, dist, value="y", *, data="", more=""):
    return f'[data]\n{data}\n[prior]\nx = "{prior}"\n[[update]]\nvalue = "{value}"\ndist = "{dist}"\n{more}\n'


def level(value="y", *, data="", more=""):
    """A standard normal prior, read with unit noise."""
    return model("Normal(mean=0, sd=1)", "Normal(mean=x, sd=1)", value, data=data, more=more)


def drifting(*, data="", more=""):
    return level(data=data, more=f'[[predict]]\nx = "RandomWalk(sd=1)"\n{more}')


def rate(*, data="", more=""):
    return model("Gamma(shape=2, rate=1)", "Poisson(mean=x * km)", data=data, more=more)


def filtered(values, gaps):
    """The mean and variance after each row of `drifting`, by the textbook recursion."""
    mean, variance, rows = 0.0, 1.0, []
    for value, gap in zip(values, gaps, strict=True):
        variance += gap
        if value is not None:
            mean, variance = mean + variance / (variance + 1) * (value - mean), variance / (variance + 1)
        rows.append((mean, variance))
    return rows
