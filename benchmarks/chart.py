"""Renders the operator's time next to the native command's as an SVG bar chart."""

from collections.abc import Sequence
from html import escape
from typing import NamedTuple

_LEFT_MARGIN, _BAR_WIDTH, _ROW_HEIGHT, _TOP_MARGIN = 220, 420, 46, 44
_OPERATOR_COLOR, _NATIVE_COLOR = "#1f6feb", "#afb8c1"


class Bar(NamedTuple):
    label: str
    operator_ms: float
    native_ms: float


def render_chart(bars: Sequence[Bar]) -> str:
    size = f'width="{_LEFT_MARGIN + _BAR_WIDTH + 100}" height="{_TOP_MARGIN + _ROW_HEIGHT * len(bars)}"'
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13" fill="#24292f">',
        f'<rect {size} fill="white"/>',
        f'<text x="{_LEFT_MARGIN}" y="22"><tspan fill="{_OPERATOR_COLOR}">■</tspan> stateshift operator'
        f'<tspan dx="20" fill="{_NATIVE_COLOR}">■</tspan> the faster of terraform and tofu</text>',
    ]
    for index, bar in enumerate(bars):
        top, max_ms = _TOP_MARGIN + _ROW_HEIGHT * index, max(bar.operator_ms, bar.native_ms)
        lines.append(f'<text x="{_LEFT_MARGIN - 10}" y="{top + 20}" text-anchor="end">{escape(bar.label)}</text>')
        for y, value, color in ((top, bar.operator_ms, _OPERATOR_COLOR), (top + 17, bar.native_ms, _NATIVE_COLOR)):
            width = max(1, round(_BAR_WIDTH * value / max_ms))
            lines.append(f'<rect x="{_LEFT_MARGIN}" y="{y}" width="{width}" height="15" fill="{color}"/>')
            lines.append(f'<text x="{_LEFT_MARGIN + width + 6}" y="{y + 12}">{value:,.0f} ms</text>')
    return "\n".join((*lines, "</svg>\n"))
