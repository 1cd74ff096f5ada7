"""Empty cells in a table's loss. Pandas writes NaN so, and other programs leave one where they did not measure."""

import math
from collections.abc import Sequence

from nightbook.logs.series import ORDER, Series
from nightbook.store.record import Curve

_CLOSING_ROWS = 3  # of a table, which may hold only the results of a test


def account_for(rows: Sequence[int], loss: Series, curve: Curve) -> list[str]:
    """What to say of the empty cells in `rows`. Where they are plainly NaN, `curve` ends on one."""
    first, last = loss.rows[0, ORDER], loss.rows[-1, ORDER]
    within, after = sum(first < row < last for row in rows), sum(row > last for row in rows)
    if not within and after > _CLOSING_ROWS:
        curve.steps.append(curve.steps[-1] + (curve.steps[-1] - curve.steps[-2] if len(curve.steps) > 1 else 1))
        curve.values.append(math.nan)
        return [f"Its last {after:,} cells are empty, and no other is. They are taken for NaN, as pandas writes it."]
    if 0 < len(rows) <= max(loss.count // 20, 1) or after > _CLOSING_ROWS * (1 + within / loss.count):
        return [f"Empty cells are left out: {len(rows):,}. Check that they were no NaN."]
    return []
