"""A Griffe extension that prepares docstrings for the reference."""

import re

import griffe

EXAMPLES = re.compile(r"^>>> .*(?:\n.+)*", re.MULTILINE)


class Prepare(griffe.Extension):
    def on_instance(self, *, obj, **_):
        if obj.docstring:  # Unfenced, `>>>` would be a quotation in Markdown.
            obj.docstring.value = EXAMPLES.sub("```pycon\n\\g<0>\n```", obj.docstring.value)
        elif not (obj.is_module or (obj.is_attribute and obj.parent.is_class)):
            # Only what has a docstring is shown. Attributes are described by their classes.
            obj.docstring = griffe.Docstring("", parent=obj)
