"""Render results as terminal tables, Markdown, an HTML report and a model card."""
