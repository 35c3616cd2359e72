"""The distribution of one quantity."""

from abc import ABC, abstractmethod


class Marginal(ABC):
    @abstractmethod
    def mean(self) -> float: ...

    @abstractmethod
    def sd(self) -> float: ...
