"""The usual names of the columns in a file of predictions."""

import re

from tsmix._src.io.predictions.cells import folded

_PROB = "prob(?:ability|abilities|as?|s)?"
_PREDICTED = "(?:y|class|pred|predict|predicted)"
# In order of preference. None does not say what its values are.
SCORES = {
    "logits": f"(?:{_PREDICTED}_?)?logits?|log_?{_PROB}|log_?odds|log_?softmax",
    "probs": f"(?:{_PREDICTED}_?)?{_PROB}|softmax|p",
    None: f"(?:{_PREDICTED}_?)?scores?|outputs?|predictions?|(?:y_?)?preds?",
}
_TRUE = "(?:true|gold|actual|gt)"
# In order of preference: beside true_label, a label is usually the model's.
LABELS = (
    f"{_TRUE}_?(?:labels?|class|y)|(?:y|label)_?true|(?:ground_?)?truth|{_TRUE}",
    "labels?|targets?|y_?(?:test|val)",
    "y|class|category|outcome|obs|observed|(?:label|class|target)_?(?:id|idx|index)",
    "(?:label|class|target)_?name|(?:label_|vote_)?counts|votes",
)
LABEL_PREFIXES = "y_?true|labels?|targets?|true|votes?|counts?|y"
PREDICTED_LABEL = f"{_PREDICTED}_?(?:label|class)|(?:y_?)?pred|predicted|prediction"
CONFIDENCE = f"conf(?:idence)?|(?:max|top)_?{_PROB}"
CLASSES = "class_?names|classes|label_?names"
ROW_NAME = r"|unnamed:? ?_?\d+|index|idx|(?:row|sample|example|image)?_?id|row|__index_level_\d+__"
# What follows a prefix in the name of a column that is not a class's.
_NOT_CLASSES = "label|class|max|true|value|id|name|idx|index"


def matches(pattern: str, name: str) -> bool:
    return re.fullmatch(pattern, folded(name)) is not None


def class_of(pattern: str, name: str) -> str | None:
    """The class in a name such as `prob_cat`, `logit0`, `P(cat)` or `cat_prob`."""
    if len(name) > 1000 or matches(pattern, name):
        return None
    prefix = "(?:{})".format(pattern.replace("_?", r"[\s_.-]?"))
    for form in (
        rf"{prefix}[\s_.:-]?(?:class[\s_]?)?(\d+)",
        rf"{prefix}\s?\((?:y\s?=\s?)?(.+)\)",
        rf"{prefix}\[(.+)\]",
        rf"{prefix}[\s_.:-](.+)",
        rf"(.+?)[\s_.:-]{prefix}",
    ):
        match = re.fullmatch(form, name.strip(), re.IGNORECASE | re.DOTALL)
        if match:
            return None if matches(_NOT_CLASSES, match[1]) else match[1].strip()
    return None


def is_known(name: str) -> bool:
    patterns = *SCORES.values(), *LABELS, PREDICTED_LABEL, CONFIDENCE
    return any(matches(pattern, name) for pattern in patterns) or any(
        class_of(pattern, name) for pattern in SCORES.values()
    )
