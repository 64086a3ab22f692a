"""A calibrated classifier for scikit-learn. It needs the extra `sklearn`."""

try:
    from tsmix._src.adapters.classifier import CalibratedClassifier
except ModuleNotFoundError as error:
    if (error.name or "").partition(".")[0] != "sklearn":
        raise
    raise ModuleNotFoundError(
        'tsmix.sklearn needs scikit-learn: pip install "tsmix[sklearn]"', name=error.name
    ) from None

__all__ = ["CalibratedClassifier"]

CalibratedClassifier.__module__ = __name__  # so that its pickles name no private module
