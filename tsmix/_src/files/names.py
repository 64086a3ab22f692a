"""The usual names of the columns in a file of predictions."""

import functools
import re

_PROB = "prob(?:ability|abilities|as?|s)?"
_PRED = "(?:y|class|pred|predict(?:ed|ions?)?|scored)"
# In order of preference, by what they say of their values.
SCORES = {
    "logits": f"(?:{_PRED}_?)?logits?|log_?odds|log_?likelihoods|filtered_resps",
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
    f"label_ids|masks|(?:{_TRUE}|ner)_?(?:tags|masks?)",
)
LABEL_PREFIXES = "y_?true|labels?|targets?|true|votes?|counts?|y"
OUTCOME = "outcomes?|actual|observed|obs|result|happened|occurred|won|true|label|is|y"
_GUESS = "pred(?:s|ict|icted|ictions?)?"
PREDICTED = (
    f"(?:{_PRED}|top_?1?)_?(?:labels?|class(?:es)?|idx|index)|top_?1|y_?hat|(?:y_?)?{_GUESS}"
)
# These are predicted classes only if they hold the labels' values.
MAYBE_PREDICTED = rf"response|.+_{_GUESS}|pred(?:icted|iction)_(?!.*(correct|right|error|id$))\D+"
# These may follow from the scores, unless they say that they are kept as they were.
OF_CLASSES = (
    f"(?:.+_)?(?:{_GUESS}|top_?1?|argmax|y_?hat|response|scored)(?:_?(?:label|class).*|_.+)?"
)
OF_SCORES = r".*(?:conf|prob|score|logit|certain|softmax|value).*|p(?:_.+|\d+)?"
CORRECT = "(?:.+_)?(?:(?:is)?correct|right|hit|acc)"
DECIDED = "tsmix_(?:set|answer|action)"  # what `apply` adds
AS_IT_WAS = "(?:.+_)?(?:raw|orig|original|uncalibrated|old|before)(?:_.+)?"
_WHOSE = "sample|sampling|case|instance|example|row|obs|survey|importance|event|freq(?:uency)?"
WEIGHT = f"(?:(?:{_WHOSE})_?)?(?:weights?|wts?|wgt)"
COUNT = "counts?|n|freq(?:uency)?|n_?(?:obs|rows)"
RANK = re.compile(r"\d+(st|nd|rd|th)?|first|second|third|fourth|fifth", re.IGNORECASE)
RANKED = ".*(label|class|categor|ind(ex|ices)|idx|top|rank|pred|name).*"
BINARY = {"0": "1", "no": "yes", "n": "y", "negative": "positive", "neg": "pos", "f": "t"}
NO_AND_YES: set[tuple[str, ...]] = set(BINARY.items())
CLASSES = "class_?names|classes|label_?names"
ID = "(?:.+_)?(?:ids?|u?uid|guid|key|idx|index)|row|(?:file|image)_?(?:name|path)?|path"
COUNTER = r"|unnamed_\d+|_*index_level_\d+_*"
_SUBJECT = (
    "patient|subject|subj|case|user|session|participant|person|individual|respondent|customer"
    "|client|member|household|speaker|student|author|donor|animal"
)
# These name the cases that several rows may share; other ids may, unless they name a group.
CASE = f"(?:{_SUBJECT})(?:_?(?:id|u?uid|key|no|nr|num|number|code))?|mrn|ids?"
TOPIC = "subject|case|session"  # if they hold words
MAYBE_CASE = "(?:.+_)?(?:ids?|u?uid|guid)|(?:file|image)_?(?:name|path)?|path"
NOT_CASE = (
    "(?:.+_)?(?:class|label|target|category|pred(?:icted|iction)?|true|gold|token|word|input"
    "|position|fold|split|model|run|experiment|seed|epoch|step|batch|version|type)_.+"
)
# What follows a prefix in the name of a column that is not a class's.
_NOT_CLASSES = "label|class|max|top_?1?|value|id|name|idx|index"
NOT_SCORES = "|".join([ID, COUNTER, WEIGHT, CLASSES, *LABELS, SCORES["top_label"]])


def matches(pattern: str, name: str) -> bool:
    return _whole(pattern).fullmatch(_words(name[:1000])) is not None


def class_of(pattern: str, name: str) -> str | None:
    """The class in a name such as `prob_cat`, `logit0`, `P(y=cat)`, `.pred_cat` or `cat_prob`."""
    match = _with_class(pattern).fullmatch(name[:1000].strip())
    if not match or matches(f"{pattern}|{_GUESS}_(is_)?correct", name):
        return None
    found = match[match.lastindex or 0].strip()
    return None if matches(_NOT_CLASSES, found) else found


def kind(*titles: str) -> str | None:
    """Which of `SCORES` these are all named as."""
    for key, pattern in SCORES.items():
        if all(matches(pattern, title) or class_of(pattern, title) for title in titles):
            classes = filter(None, (class_of(pattern, title) for title in titles))
            if list(map(str.lower, classes)) != ["true"]:  # p_true is the true class's
                return key
    return None


def is_known(name: str) -> bool:
    return bool(kind(name)) or matches("|".join([*LABELS, PREDICTED]), name)


@functools.lru_cache(2**17)  # each of up to 100,000 names meets dozens of patterns
def _words(name: str) -> str:
    return re.sub(r"[\s_.:(-]+|(?<=[a-z])(?=[A-Z])", "_", name.strip(" .()%"))


@functools.cache
def _whole(pattern: str) -> re.Pattern[str]:
    return re.compile(pattern, re.IGNORECASE)


@functools.cache
def _with_class(pattern: str) -> re.Pattern[str]:
    prefix = r"\.?(?:{})".format(pattern.replace("_?", r"[\s_.-]?"))
    gap = r"(?:[\s_.:-]|(?-i:(?<=[a-z])(?=[A-Z])))"
    forms = (
        rf"{prefix}[\s_.:-]?(?:class[\s_]?)?(\d+)|{prefix}(?:\s?\(|\[)(?:\w+\s?=)?(.+)[)\]]"
        rf"|{prefix}{gap}(?:class=)?(.+)|(?:class[\s_]?(?=\d))?(.+?){gap}{prefix}"
    )
    return re.compile(forms, re.IGNORECASE | re.DOTALL)
