"""HTML as a tree, so that a name in a program can only ever be text."""

from __future__ import annotations

from xml.etree.ElementTree import Element


def tag(name: str, /, *children: Element | str, **attributes: object) -> Element:
    """In an attribute's name, an underscore is a hyphen, or nothing at the end."""
    named = {key.rstrip("_").replace("_", "-"): str(it) for key, it in attributes.items()}
    element = Element(name, named)
    for child in children:
        if isinstance(child, Element):
            element.append(child)
        elif len(element):
            element[-1].tail = (element[-1].tail or "") + child
        else:
            element.text = (element.text or "") + child
    return element
