"""Choose a recipe, train it, and hand back the best model that the time allows.

  clipft fit model=siglip-b-16 data=folder data.train=photos/train data.val=photos/val fit.max_time=20m

It takes the overrides of `clipft train`. A key that you set is not searched.
"""

from clipft.commands.call import Call


def run(call: Call) -> None:
    from clipft.run.request import for_fit
    from clipft.run.start import start

    start(for_fit(call.overrides()))
