"""Choose a recipe, train it, and hand back the best model that the time allows.

  clipft fit model=siglip-b-16 data=folder data.train=photos/train data.val=photos/val fit.max_time=20m

It takes the overrides of `clipft train`. A key that you set is not searched.
"""

from clipft.commands.call import Call


def run(call: Call) -> None:
    from clipft.fitting.start import start_fit

    start_fit(call.overrides())
