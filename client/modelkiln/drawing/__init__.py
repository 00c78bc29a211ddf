"""Pictures of a model, made from its report. An invalid spec is drawn as far as it could be read.
Given an estimate in place of a report, they are coloured by memory.

Each block is a panel of its own, which unfolds beside the box that stands for it. So a panel is laid out once, and
the picture and the page show the very same panels:

    outline -> panels -> layout -> svg -> picture, page
"""

from modelkiln.drawing.page import to_frame, to_html
from modelkiln.drawing.picture import to_svg

__all__ = ["to_frame", "to_html", "to_svg"]
