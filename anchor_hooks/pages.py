"""HTML pages from templates, in which a user's text stays text."""

import jinja2

_FRAME = '<iframe srcdoc="{{ page }}" title="{{ title }}" style="width:100%;height:80vh;border:0"></iframe>'


def templates_in(package: str) -> jinja2.Environment:
    """The templates beside a package's modules."""
    loader = jinja2.PackageLoader(package, ".")
    return jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined)


def in_a_frame(page: str, title: str) -> str:
    """A whole page for a notebook, whose own styles it then leaves alone."""
    return jinja2.Template(_FRAME, autoescape=True).render(page=page, title=title)
