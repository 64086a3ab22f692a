"""The usual names of the columns in a file of predictions."""

import re

_PROB = "prob(?:ability|abilities|as?|s)?"
_PRED = "(?:y|class|pred|predict(?:ed|ions?)?|scored)"
# In order of preference, by what they say of their values.
SCORES = {
    "logits": f"(?:{_PRED}_?)?logits?|log_?odds",
    "log_probs": f"(?:{_PRED}_?)?(?:log|ln)_?(?:{_PROB}|p|softmax)",
    "probs": f"(?:{_PRED}_?)?{_PROB}|softmax|p",
    "top_label": f"(?:{_PRED}_?)?conf(?:idences?)?|(?:max|top_?1?)_?(?:{_PROB}|score|conf)",
    "unsaid": f"(?:{_PRED}_?)?scores?|outputs?|predictions?|(?:y_?)?preds?",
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
_GUESS = "pred(?:s|ict|icted|ictions?)?"
PREDICTED = (
    f"(?:{_PRED}|top_?1?)_?(?:labels?|class(?:es)?|idx|index)|top_?1|y_?hat|(?:y_?)?{_GUESS}"
)
# These are predicted classes only if they hold the labels' values.
MAYBE_PREDICTED = rf"response|.+_{_GUESS}|pred(?:icted|iction)_(?!.*(correct|right|error|id$))\D+"
_WHOSE = "sample|sampling|case|instance|example|row|obs|survey|importance|event|freq(?:uency)?"
WEIGHT = f"(?:(?:{_WHOSE})_?)?(?:weights?|wts?|wgt)"
RANKED = ".*(label|class|categor|ind(ex|ices)|idx|top|rank|pred|name).*"
BINARY = {"0": "1", "no": "yes", "n": "y", "negative": "positive", "neg": "pos", "f": "t"}
CLASSES = "class_?names|classes|label_?names"
ID = "(?:.+_)?(?:ids?|u?uid|guid|key|idx|index)|row|(?:file|image)_?(?:name|path)?|path"
COUNTER = r"|unnamed_\d+|_*index_level_\d+_*"
# What follows a prefix in the name of a column that is not a class's.
_NOT_CLASSES = "label|class|max|top_?1?|value|id|name|idx|index"
NOT_SCORES = "|".join([ID, COUNTER, WEIGHT, CLASSES, *LABELS, SCORES["top_label"]])


def matches(pattern: str, name: str) -> bool:
    words = re.sub(r"[\s_.:(-]+|(?<=[a-z])(?=[A-Z])", "_", name[:1000].strip(" .()%"))
    return re.fullmatch(pattern, words, re.IGNORECASE) is not None


def class_of(pattern: str, name: str) -> str | None:
    """The class in a name such as `prob_cat`, `logit0`, `P(y=cat)`, `.pred_cat` or `cat_prob`."""
    prefix = r"\.?(?:{})".format(pattern.replace("_?", r"[\s_.-]?"))
    gap = r"(?:[\s_.:-]|(?-i:(?<=[a-z])(?=[A-Z])))"
    forms = (
        rf"{prefix}[\s_.:-]?(?:class[\s_]?)?(\d+)|{prefix}(?:\s?\(|\[)(?:\w+\s?=)?(.+)[)\]]"
        rf"|{prefix}{gap}(?:class=)?(.+)|(?:class[\s_]?(?=\d))?(.+?){gap}{prefix}"
    )
    match = re.fullmatch(forms, name[:1000].strip(), re.IGNORECASE | re.DOTALL)
    if not match or matches(f"{pattern}|{_GUESS}_(is_)?correct", name):
        return None
    found = match[match.lastindex or 0].strip()
    return None if matches(_NOT_CLASSES, found) else found


def kind(*titles: str) -> str | None:
    """Which of `SCORES` these are all named as."""
    for key, pattern in SCORES.items():
        found = [matches(pattern, title) or class_of(pattern, title) for title in titles]
        if all(found) and [str(x).lower() for x in found if x is not True] != ["true"]:
            return key
    return None


def is_known(name: str) -> bool:
    return bool(kind(name)) or matches("|".join([*LABELS, PREDICTED]), name)
