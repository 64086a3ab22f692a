"""Classifiers that keep only arrays. Stored pickles name them, so they must stay here."""

import numpy as np
from scipy import special
from sklearn.base import BaseEstimator, ClassifierMixin


class Centroids(ClassifierMixin, BaseEstimator):
    def fit(self, X, y):
        self.classes_ = np.unique(y)
        self.centres_ = np.array([X[y == name].mean(0) for name in self.classes_])
        return self

    def closeness(self, X):
        return -np.square(X[:, None] - self.centres_).sum(2)

    def predict(self, X):
        return self.classes_[self.closeness(X).argmax(1)]

    def predict_proba(self, X):
        return special.softmax(self.closeness(X), 1)


class CentroidMargins(Centroids):
    def decision_function(self, X):
        scores = self.closeness(X)
        return scores if len(self.classes_) > 2 else scores[:, 1] - scores[:, 0]
