"""Signs that a site writes a column in another way than the rest. Only the site can see them."""

from collections.abc import Iterator

import numpy as np

from fedloom.data.table import Table
from fedloom.tasks.features import TableFeatures
from fedloom.tasks.holder import categories

_SAMPLE_ROWS = 5000
_FEWEST_VALUES = 10
_OTHER_SCALE = 10
_FEW_NAMES = 12


def oddities(features: TableFeatures, table: Table) -> Iterator[str]:
    sample = table.take(slice(_SAMPLE_ROWS))
    for number in (number for number in features.numbers if len(number.mean) == 1 and number.std != [1]):
        values = sample.numbers(number.name).astype(np.float64)
        values, usual = abs(values[values == values]), abs(number.mean[0])
        # Larger values would pull the common mean with them, so it is the sites with small ones that notice.
        if len(np.unique(values)) >= _FEWEST_VALUES and _OTHER_SCALE * values.max() < usual:
            yield (
                f"Column {number.name!r} is about {np.median(values):.3g} here, but {usual:.3g} over all sites. "
                "Check its unit with the organiser."
            )
    for category in (category for category in features.categories if len(category.names) <= _FEW_NAMES):
        own = categories(sample, category.name).counts()
        used, unused = ([name for name in category.names if (name in own) == here] for here in (True, False))
        if 1 < len(used) <= len(unused):
            yield (
                f"In column {category.name!r} this site has {', '.join(used)}, but other sites {', '.join(unused)}. "
                "If these mean the same, the model will not know: agree on one spelling."
            )
