"""Renders a `Document` as HTML, Markdown and LaTeX. The templates escape every string that they receive."""

import base64
import io
import re
import textwrap
import unicodedata
import warnings
from functools import cache
from pathlib import Path
from typing import Any

import jinja2

from curlrun.reporting.document import Plot, ReportDocument, Table
from curlrun.serialization.files import write_atomically, write_text

LATEX_ESCAPES = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "\n": " ", "\t": " "},
    "\0": "{}",  # inserted between characters that would form a ligature
    **{"<": r"\textless{}", ">": r"\textgreater{}", "–": "--", "…": r"\ldots{}", "†": r"\dag{}", "−": "$-$"},
    **{"Δ": r"$\Delta$", "|": r"\textbar{}"},
    **{"μ": r"$\mu$", "τ": r"$\tau$", "σ": r"$\sigma$", "ρ": r"$\rho$", "≠": r"$\neq$", "≤": r"$\leq$", "≥": r"$\geq$"},
}
# Jinja's default delimiters conflict with LaTeX's braces.
LATEX_SYNTAX: Any = {"variable_start_string": "<<", "variable_end_string": ">>", "line_statement_prefix": "%%"}
LINE_STYLES: dict[str, dict[str, Any]] = {
    "line": {},
    "marked": {"marker": "o", "markersize": 4},
    "dashed": {"linestyle": "--"},
    "points": {"marker": "o", "markersize": 3, "linestyle": "none", "alpha": 0.7},
    "bar": {"linewidth": 14, "solid_capstyle": "butt"},
}
MATPLOTLIB_SETTINGS: Any = {
    "text.parse_math": False,  # class names may contain "$"
    "svg.fonttype": "none",  # browsers have fonts for more scripts than matplotlib
    "pdf.fonttype": 42,  # publishers reject Type 3 fonts
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
}
MAX_LEGEND_LINE_LENGTH = 32


class _SafeText(str):
    """Generated text, which is not escaped."""


def write_html(document: ReportDocument, path: Path) -> None:
    """Write a self-contained page."""
    write_text(path, _create_environment("html").get_template("page.html").render(document=document))


def write_document(document: ReportDocument, directory: Path, stem: str) -> list[Path]:
    """Write STEM.html, .md and .tex, and the plots as PNG and PDF in STEM-plots/. Return the PNG files, in order."""
    write_html(document, directory / f"{stem}.html")
    for stale_file in (directory / f"{stem}-plots").glob("[0-9][0-9]*-*.p[nd][gf]"):
        stale_file.unlink()
    plots = [plot for section in document.sections for plot in section.plots]
    plot_paths = {}
    for number, plot in enumerate(plots, 1):
        slug = re.sub("[^a-z0-9]+", "-", plot.title.lower()).strip("-")[:60]
        plot_paths[id(plot)] = _SafeText(f"{stem}-plots/{number:02}-{slug}")
        (directory / f"{stem}-plots").mkdir(exist_ok=True)
        for file_format in ("png", "pdf"):
            with write_atomically(directory / f"{plot_paths[id(plot)]}.{file_format}") as temporary_path:
                temporary_path.write_bytes(render_plot(plot, file_format))
    for file_format in ("md", "tex"):
        template = _create_environment(file_format).get_template(f"report.{file_format}")
        text = template.render(document=document, get_plot_path=lambda plot: plot_paths[id(plot)])
        write_text(directory / f"{stem}.{file_format}", text)
    return [directory / f"{path}.png" for path in plot_paths.values()]


def write_latex_fragment(tables: list[Table], path: Path) -> None:
    """Write `tables` for `\\input`, with the labels tab:STEM-1, tab:STEM-2, and so on."""
    write_text(path, _create_environment("tex").get_template("fragment.tex").render(tables=tables, stem=path.stem))


def render_plot(plot: Plot, file_format: str) -> bytes:
    """Return the content of an "svg", "pdf" or "png" file."""
    import matplotlib
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator, NullLocator, StrMethodFormatter

    with matplotlib.rc_context(MATPLOTLIB_SETTINGS), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = Figure(figsize=(7.4, 3.2), dpi=130)
        axes = figure.add_axes((0.085, 0.15, 0.57, 0.81), xlabel=plot.x_label, ylabel=plot.y_label)
        for index, series in enumerate(plot.series):
            color = f"C{index if series.color_index is None else series.color_index}"
            # The leading space prevents matplotlib from omitting a label that starts with an underscore.
            label = " " + "\n ".join(textwrap.wrap(series.label, MAX_LEGEND_LINE_LENGTH, max_lines=2, placeholder="…"))
            axes.errorbar(
                series.x, series.y, series.error, capsize=2, color=color, label=label, **LINE_STYLES[series.style]
            )
        for name, axis in (("x", axes.xaxis), ("y", axes.yaxis)):
            if name in plot.log_axes:
                axes.set(**{f"{name}scale": "log"})
                axis.set_minor_locator(NullLocator())
            else:
                axis.set_major_locator(MaxNLocator(5))
            axis.set_major_formatter(StrMethodFormatter("{x:g}"))
        x_values = sorted({x for series in plot.series for x in series.x})
        if plot.x_categories:
            axes.set_xticks(range(len(plot.x_categories)), plot.x_categories)
        elif len(x_values) <= 9 and all(x in (round(x, 2), float(f"{x:.1g}")) for x in x_values):
            axes.set_xticks(x_values)
        figure.legend(handles=axes.containers, loc=(0.665, 0.1), frameon=False, handletextpad=0.2)
        figure.savefig(buffer := io.BytesIO(), format=file_format)
    return buffer.getvalue()


def escape_markdown(text: str) -> str:
    """Escape markup characters. An underscore inside a word is not markup."""
    text = re.sub(r"[\\`*\[\]|#~$&]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.splitlines()))
    return text.replace("<", "&lt;").replace(">", "&gt;")


def escape_latex(text: str) -> str:
    """Escape markup characters, and write those that pdfLaTeX has no font for as code points."""
    text = re.sub(r"(?<!\S)-(?=\d)", "−", text)
    return "".join(map(_escape_latex_character, re.sub(r"(?<=[-`',!?])(?=[-`',])", "\0", text)))


def _escape_latex_character(character: str) -> str:
    is_accented_latin = ord(character) < 0x180 and unicodedata.normalize("NFD", character)[0].isascii()
    has_glyph = character.isprintable() and (ord(character) < 0x100 or is_accented_latin)
    return LATEX_ESCAPES.get(character, character if has_glyph else f"(U+{ord(character):04X})")


@cache
def _create_environment(file_format: str) -> jinja2.Environment:
    escape = {"md": escape_markdown, "tex": escape_latex}.get(file_format)
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("curlrun.reporting"),
        autoescape=file_format == "html",
        finalize=lambda value: value if escape is None or isinstance(value, _SafeText) else escape(str(value)),
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
        **(LATEX_SYNTAX if file_format == "tex" else {}),
    )
    environment.tests["best"] = lambda cell: getattr(cell, "is_best", False)
    environment.filters |= {
        "mark_safe": _SafeText,
        "type_name": lambda part: type(part).__name__,
        "base64": lambda content: base64.b64encode(content).decode(),
        "render_svg": lambda plot: render_plot(plot, "svg"),
    }
    return environment
