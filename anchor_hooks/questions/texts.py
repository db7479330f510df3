"""A Dataset of texts, which a notebook shows as a table."""

import jinja2
import xarray as xr

_MOST_ROWS = 200
# The two classes keep a notebook from reading dollar signs as mathematics.
_TABLE = jinja2.Template(
    """<table class="tex2jax_ignore mathjax_ignore">
<tr>{% for name in names %}<th style="text-align: left">{{ name }}</th>{% endfor %}</tr>
{% for row in rows %}<tr>{% for cell in row %}<td style="text-align: left; vertical-align: top; white-space: pre-wrap">
{{- "%.4g" % cell if cell is float else cell }}</td>{% endfor %}</tr>
{% endfor %}</table>
{% if left_out %}<p>{{ left_out }} more rows are not shown. Use .sel, or .to_dataframe().</p>{% endif %}""",
    autoescape=True,
)


class Texts(xr.Dataset):
    """What `ah.generate` gives: a Dataset in all but how it is shown."""

    __slots__ = ()

    def _repr_html_(self) -> str:
        if not self.dims:
            return super()._repr_html_()
        table = self.to_dataframe()
        table = table[sorted(table.columns, key=lambda name: name != "prompt")].reset_index()
        rows = table.head(_MOST_ROWS).astype(object).to_numpy().tolist()
        return _TABLE.render(names=table.columns, rows=rows, left_out=max(len(table) - _MOST_ROWS, 0))
