"""The one place that picks a filter: at the start, from the whole model, and again whenever one declines a step."""

from seqbayes.filters.planner.handover import advance, advance_all, hand_over, smooth
from seqbayes.filters.planner.nesting import replanned
from seqbayes.filters.planner.start import Asked, Planner

__all__ = ["Asked", "Planner", "advance", "advance_all", "hand_over", "replanned", "smooth"]
