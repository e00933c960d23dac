"""Terminal text, Plotly figures and HTML, each defined once."""
