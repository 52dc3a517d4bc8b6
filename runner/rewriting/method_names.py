"""The methods of a model that, by their names, are no part of what it computes."""

import re

# Lightning's hooks and their like, which hold the metrics and transforms too.
SCORES = re.compile(r"^(on_|fit|eval|test|valid)|^(train|log|score)$|_step$|metric|accuracy|loss")
SETS_UP = re.compile(r"^(__|configure_|_?init|_?reset)")
