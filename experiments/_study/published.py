"""The paper's tables: the figures of Chidambaram & Ge, arXiv 2306.00740, and ours beside them."""

from collections.abc import Mapping, Sequence
from typing import Any

from experiments._study.protocols import ACE, EXPLANATION, INTERPOLATES, Row
from experiments._study.settings import DEFAULTS, PAPER
from experiments._study.summary import REFERENCES, conditions, lines, percent, select, spread
from tsmix._src.console.tables import Part, Report, Table

# By method and whether it is temperature-scaled: the mean and deviation of NLL, ECE and ACE.
Published = dict[tuple[str, bool], tuple[tuple[float, float], ...]]
# Table 2, by μ.
GAUSSIAN: dict[float, Published] = {
    0.25: {
        ("erm", True): ((0.2593, 0.0341), (0.0407, 0.0026), (0.3114, 0.0520)),
        ("mixup", False): ((0.1912, 0.0111), (0.1161, 0.0096), (0.1629, 0.0192)),
        ("2-mixup", False): ((0.2205, 0.0338), (0.1490, 0.0226), (0.1918, 0.0282)),
        ("4-mixup", False): ((0.2729, 0.0299), (0.1979, 0.0199), (0.1804, 0.0103)),
    },
    0.05: {
        ("erm", True): ((3.7331, 0.4986), (0.4047, 0.0173), (0.2755, 0.0225)),
        ("mixup", False): ((0.7487, 0.0356), (0.1481, 0.0227), (0.1456, 0.0218)),
        ("2-mixup", False): ((0.7197, 0.0150), (0.1169, 0.0095), (0.1192, 0.0175)),
        ("4-mixup", False): ((0.6784, 0.0079), (0.0549, 0.0164), (0.1374, 0.0370)),
    },
    0.01: {
        ("erm", True): ((4.2977, 0.5641), (0.4686, 0.0059), (0.2972, 0.0167)),
        ("mixup", False): ((0.8247, 0.0400), (0.1945, 0.0204), (0.2174, 0.0416)),
        ("2-mixup", False): ((0.7996, 0.0331), (0.1842, 0.0292), (0.2085, 0.0324)),
        ("4-mixup", False): ((0.7444, 0.0254), (0.1018, 0.0305), (0.2279, 0.0408)),
    },
}
# By data set and label noise. ERM + TS and Mixup are from Tables 3 to 5, the others from the
# coarser Tables 6 to 8.
IMAGES: dict[tuple[str, float], Published] = {
    ("cifar10", 0.0): {
        ("erm", False): ((2.21, 0.2), (0.232, 0.014), (0.271, 0.014)),
        ("erm", True): ((2.0109, 0.175), (0.2259, 0.0057), (0.2562, 0.0188)),
        ("mixup", False): ((0.819, 0.0349), (0.0709, 0.0103), (0.1012, 0.0132)),
        ("mixup", True): ((0.82, 0.04), (0.067, 0.005), (0.102, 0.011)),
    },
    ("cifar10", 0.25): {
        ("erm", False): ((3.53, 0.23), (0.364, 0.02), (0.297, 0.009)),
        ("erm", True): ((3.2091, 0.2042), (0.354, 0.0194), (0.2909, 0.0108)),
        ("mixup", False): ((1.3102, 0.0311), (0.1055, 0.02), (0.1216, 0.0327)),
        ("mixup", True): ((1.3, 0.03), (0.089, 0.016), (0.093, 0.018)),
    },
    ("cifar10", 0.5): {
        ("erm", False): ((6.57, 0.81), (0.564, 0.01), (0.374, 0.008)),
        ("erm", True): ((5.9533, 0.7209), (0.554, 0.0111), (0.3691, 0.0114)),
        ("mixup", False): ((1.7729, 0.0773), (0.176, 0.0569), (0.206, 0.0471)),
        ("mixup", True): ((1.76, 0.07), (0.164, 0.051), (0.21, 0.039)),
    },
    ("cifar100", 0.0): {
        ("erm", False): ((6.02, 0.92), (0.455, 0.041), (0.383, 0.023)),
        ("erm", True): ((5.4969, 0.8198), (0.437, 0.0413), (0.3702, 0.025)),
        ("mixup", False): ((2.4608, 0.0482), (0.0811, 0.0175), (0.1004, 0.0197)),
        ("mixup", True): ((2.45, 0.05), (0.068, 0.013), (0.082, 0.015)),
    },
    ("cifar100", 0.25): {
        ("erm", False): ((6.97, 0.45), (0.512, 0.016), (0.412, 0.012)),
        ("erm", True): ((6.3767, 0.4089), (0.489, 0.0164), (0.3992, 0.0193)),
        ("mixup", False): ((2.9753, 0.1004), (0.0634, 0.0159), (0.0986, 0.0245)),
        ("mixup", True): ((2.98, 0.1), (0.064, 0.015), (0.1, 0.022)),
    },
    ("cifar100", 0.5): {
        ("erm", False): ((8.78, 0.67), (0.61, 0.016), (0.471, 0.014)),
        ("erm", True): ((8.0224, 0.6025), (0.5846, 0.0162), (0.4608, 0.0218)),
        ("mixup", False): ((3.5443, 0.0367), (0.0649, 0.0251), (0.1274, 0.055)),
        ("mixup", True): ((3.54, 0.04), (0.062, 0.02), (0.118, 0.032)),
    },
    ("svhn", 0.0): {
        ("erm", False): ((0.76, 0.13), (0.071, 0.005), (0.243, 0.041)),
        ("erm", True): ((0.6919, 0.1178), (0.0696, 0.0051), (0.2436, 0.0409)),
        ("mixup", False): ((0.3441, 0.0348), (0.0918, 0.0083), (0.0643, 0.0091)),
        ("mixup", True): ((0.33, 0.04), (0.078, 0.006), (0.074, 0.024)),
    },
    ("svhn", 0.25): {
        ("erm", False): ((1.84, 0.27), (0.214, 0.022), (0.217, 0.018)),
        ("erm", True): ((1.6797, 0.2442), (0.207, 0.0227), (0.2049, 0.0189)),
        ("mixup", False): ((0.8546, 0.0358), (0.0892, 0.033), (0.0937, 0.0139)),
        ("mixup", True): ((0.86, 0.04), (0.095, 0.036), (0.099, 0.012)),
    },
    ("svhn", 0.5): {
        ("erm", False): ((4.61, 0.41), (0.488, 0.017), (0.288, 0.01)),
        ("erm", True): ((4.1807, 0.3642), (0.4799, 0.0175), (0.2851, 0.0108)),
        ("mixup", False): ((1.503, 0.0367), (0.1314, 0.0255), (0.188, 0.0277)),
        ("mixup", True): ((1.5, 0.04), (0.12, 0.023), (0.19, 0.035)),
    },
}
# Table 1: the mean largest and second-largest training logit.
TRAINING_LOGITS = {
    "cifar10": (14.5755, 0.3650),
    "cifar100": (18.6198, 5.4575),
    "svhn": (11.5285, -4.1904),
}


def gaussian_report(config: Mapping[str, Any], rows: Sequence[Row]) -> Report:
    legend = "KL is to the true posterior, and the oracle T minimises it."
    tables = _protocol_tables(config, rows, GAUSSIAN)
    return [*tables, EXPLANATION, f"{_legend(config)} {legend} {gaussian_caption(config)}"]


def image_report(config: Mapping[str, Any], rows: Sequence[Row]) -> Report:
    figures = {
        noise: theirs
        for (name, noise), theirs in IMAGES.items()
        # The paper's test labels are clean.
        if name == config["dataset"] and (noise == 0 or "test_labels" not in config)
    }
    by_noise = {noise: select(rows, noise=noise) for noise in config["noise"]}
    tables = (
        *_protocol_tables(config, rows, figures),
        _calibration_labels_table(by_noise),
        by_test_labels_table(by_noise),
        _training_table(config["dataset"], by_noise),
    )
    report: list[Part] = [image_caption(config), *(table for table in tables if table.rows)]
    erm = select(rows, method="erm")
    unfitted = sorted({row["noise"] for row in erm if row["train_accuracy"] < INTERPOLATES})
    if unfitted:
        report.append(
            f"At noise {', '.join(map(percent, unfitted))}, ERM fits under {percent(INTERPOLATES)} "
            "of its training labels. The paper's claim is about models that fit them; "
            "raise --epochs."
        )
    return [*report, EXPLANATION, f"{_legend(config)} Published figures are for the official sets."]


def image_caption(config: Mapping[str, Any]) -> str:
    used, available = config["train_size"] + config["calibration_size"], config["available_size"]
    fewer = [f"{used:,} of {available:,} training images"] if used < available else []
    labels = "clean" if config["clean_calibration"] else "noisy"
    test_labels = " (noisy labels)" if "test_labels" in config else ""
    return (
        f"Data: {config['data']}; {config['train_size']:,} training, "
        f"{config['calibration_size']:,} calibration ({labels} labels) and "
        f"{config['test_size']:,} test images{test_labels}. {_reduction_note(config, *fewer)}"
    )


def gaussian_caption(config: Mapping[str, Any]) -> str:
    return _reduction_note(config)


def _reduction_note(config: Mapping[str, Any], *others: str) -> str:
    """How a configuration departs from the paper's training."""
    paper = PAPER | {"augment": "none"}
    paper |= {name: DEFAULTS[name] for name in ("precision", "optimizer", "schedule")}
    paper["weight_decay"] = 0
    shown = dict(config) | {"augment": " and ".join(config.get("augment", ["none"]))}
    if config["erm_max_epochs"] > config["epochs"]:
        shown["epochs"] = f"{config['epochs']}, ERM up to {config['erm_max_epochs']} until it fits"
    if config.get("until_fit"):
        shown["epochs"] = f"until ERM fits, at most {config['epochs']}"
    reduced = [
        f"{name.replace('_', ' ')} {shown[name]} (paper: {value})"
        for name, value in paper.items()
        if shown.get(name, value) != value
    ]
    reduced += others
    return f"Reduced run: {'; '.join(reduced)}." if reduced else "The paper's full settings."


def _legend(config: Mapping[str, Any]) -> str:
    legend = "TS is temperature scaling; T = ∞ is the uniform prediction."
    if config["seeds"] > 1:
        legend += " Cells are the mean ± standard deviation over seeds; T is the median."
    return legend


def _protocol_tables(
    config: Mapping[str, Any], rows: Sequence[Row], figures: Mapping[float, Published]
) -> list[Table]:
    tables = []
    for condition in conditions(config):
        own, theirs = condition.select(rows), figures.get(condition.value, {})
        if own:
            tables.append(_paper_table(condition.label, own, theirs))
            tables.append(_standard_table(condition.label, own))
    return tables


def _paper_table(title: str, rows: Sequence[Row], figures: Published) -> Table:
    header, body = ["Method", "T"], []
    for name in ("NLL", "ECE", "ACE"):
        header += [name, "published"] if figures else [name]
    for line in lines(rows, "paper"):
        theirs, cells = figures.get((line.method, line.scaled)), [line.label, line.temperature()]
        for index, key in enumerate(("nll", "ece", ACE["paper"])):
            cells.append(line.cell(key))
            if figures:
                cells.append(spread(*theirs[index]) if theirs else "")
        body.append(cells)
    return Table(f"{title}, paper protocol", header, body)


def _standard_table(title: str, rows: Sequence[Row]) -> Table:
    header, body = ["Method", "T", "Accuracy", "NLL", "ECE", "ACE"], []
    if rows[0]["kl"] is not None:  # the posterior is known
        header += ["KL", "Oracle T"]
    for line in lines(rows, "standard"):
        scores = map(line.cell, ("accuracy", "nll", "ece", ACE["standard"], "kl"))
        cells = [line.label, line.temperature(), *scores, line.temperature("oracle_")]
        body.append(cells[: len(header)])
    return Table(f"{title}, standard protocol", header, body)


def _calibration_labels_table(by_noise: Mapping[float, Sequence[Row]]) -> Table:
    body = []
    for noise, rows in by_noise.items():
        for line in filter(lambda line: line.scaled, lines(rows, "standard")):
            cells = [f"{percent(noise)}, {line.label}"]
            for labels in ("noisy", "clean"):
                variant = line.nested("by_calibration_labels", labels)
                cells += [variant.temperature(), variant.cell("nll"), variant.cell("ece")]
            body.append(cells)
    header = ("Noise, method", "Noisy: T", "NLL", "ECE", "Clean: T", "NLL", "ECE")
    title = "T fitted to noisy or to clean calibration labels, standard protocol"
    return Table(title, header, body)


def by_test_labels_table(by_noise: Mapping[float, Sequence[Row]]) -> Table:
    body = []
    for noise, rows in by_noise.items():
        for line in lines([row for row in rows if noise and "by_test_labels" in row], "standard"):
            cells = [f"{percent(noise)}, {line.label}"]
            for labels in ("clean", "noisy"):
                cells += map(line.nested("by_test_labels", labels).cell, ("accuracy", "nll", "ece"))
            body.append(cells)
    header = ("Noise, method", "Clean: accuracy", "NLL", "ECE", "Noisy: accuracy", "NLL", "ECE")
    return Table("On clean and on noisy test labels, standard protocol", header, body)


def _training_table(dataset: str, by_noise: Mapping[float, Sequence[Row]]) -> Table:
    keys = ("train_accuracy", "train_max_logit", "train_second_logit")
    body = [
        [f"{percent(noise)}, {line.label}", line.cell("epochs", digits=0), *map(line.cell, keys)]
        for noise, rows in by_noise.items()
        for line in lines(rows, "standard")
        if line.calibrator == "none" and line.method not in REFERENCES
    ]
    if dataset in TRAINING_LOGITS:
        theirs = (spread(value, None) for value in TRAINING_LOGITS[dataset])
        body.append(["0%, ERM, published", "200", "", *theirs])
    header = ("Noise, method", "Epochs", "Accuracy", "Largest logit", "Second largest")
    return Table("On the training images and labels (Table 1)", header, body)
