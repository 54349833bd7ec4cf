"""The linter keeps private attributes out of the viewer's Python, but it cannot read templates."""

from jinja2 import nodes

from runback.viewer.rendering import _environment


def private_names(source):
    tree = _environment(is_export=False).parse(source)
    names = [node.attr for node in tree.find_all(nodes.Getattr)]
    # A string can name an attribute too, as in run["_recording"] or run | attr("_recording").
    names += [node.value for node in tree.find_all(nodes.Const) if isinstance(node.value, str)]
    return [name for name in names if name.startswith("_") and name.strip("_")]


def test_no_template_uses_a_private_attribute():
    environment = _environment(is_export=False)
    names = environment.list_templates()
    assert names
    for name in names:
        source, _, _ = environment.loader.get_source(environment, name)
        assert private_names(source) == [], name


def test_each_way_to_reach_a_private_attribute_is_noticed():
    source = '{{ run.id }} {{ run._a }} {{ run["_b"] }} {{ run | attr("_c") }}'
    assert private_names(source) == ["_a", "_b", "_c"]
