"""What is wrong with a value, by a JSON schema that a person or a server wrote."""

from itertools import islice
from typing import Any

import jsonschema
from referencing import Registry, Resource
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT202012

from ..apis.codec import Json


def check_schema(schema: Json) -> None:
    try:
        _draft_of(schema).check_schema(schema)
    except jsonschema.SchemaError as error:
        raise TypeError(
            f"its schema is not valid: {error.message} - at `{error.json_path}`"
        ) from None


def problems_of(value: Any, schema: Json) -> str:
    """The first few, for the model to read, or "" if there are none."""
    validator = _draft_of(schema)(schema, registry=Registry())  # an empty one fetches nothing
    errors = islice(validator.iter_errors(value), 10)
    return "; ".join(f"{each.message[:500]} - at `{each.json_path}`" for each in errors)


def _draft_of(schema: Json) -> Any:
    return jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)


def check_references(schema: Json) -> None:
    """Each must lead to a place in the schema itself, as nothing is ever fetched."""
    root = Resource.from_contents(schema, DRAFT202012)
    found = [(root, Registry().resolver_with_root(root))]
    for resource, resolver in found:  # which grows as it is read
        contents = resource.contents if isinstance(resource.contents, dict) else {}
        for reference in filter(None, map(contents.get, ("$ref", "$dynamicRef"))):
            try:
                resolver.lookup(reference)
            except Unresolvable:
                raise TypeError(f"its schema does not hold the $ref {reference!r}") from None
        found += [(each, resolver.in_subresource(each)) for each in resource.subresources()]
