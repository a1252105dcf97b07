"""An independent oracle for constrained decoding: generates schemas, and validates outputs with jsonschema.

`generate SEED COUNT` prints one case per line: a schema, and scalars with whether each satisfies it.
`validate` reads lines of a schema and its outputs, and prints each output that does not satisfy its schema.
"""

import datetime
import enum
import ipaddress
import json
import pathlib
import random
import sys
import uuid
from fractions import Fraction
from typing import Annotated, Any, Literal

import pydantic
from jsonschema import Draft202012Validator, ValidationError, validators

NAMES = ["a", "b", "ab", "size", "名", 'q"\\', "x_1"]
NUMBERS = [0, 1, -1, 2, 7, 10, -10, 99, 100, 255, 0.5, -0.25, 1.0, 0.1, 12.75, 1e-7]
NUMBERS += [2**53 + 1, -(2**63), 2**63 - 1, 2**64 - 1, 1234567890123456789]
BOUNDS = [*NUMBERS, 10**30 + 1, -(10**30) - 1, 3.4028235e38, -3.4028235e38, 1.7976931348623157e308]
DIVISORS = [1, 2, 3, 5, 7, 10, 60, 1000, 2**30, 0.5, 0.25, 0.01, 1.5]
SCALARS = [None, True, False, "", "a", "ab", "abc", "1", "a\nb", "名", *NUMBERS, 3, 6, -5, 50, 0.75, 2**53]
PATTERNS = ["^a", "b$", "^[a-c]+$", "^(a|名)*$", r"^\d{1,3}$", r"^\S+$", r"^\W$", "^.{2}$", '["\\\\]', "^size$", "a|^b"]
PATTERNS += ["^(?!a).*$", r"^(?=.*\d)[a-z\d]{2,4}$", r"^[\w-]+$", r"^[^\w\s]?$", "^(ab|b)$", r"^[\s\S]{0,2}$"]
FORMATS = ["date", "uuid", "ipv4", "ipv6", "email", "binary"]
TYPES = ["null", "boolean", "integer", "number", "string", "array", "object"]


def check_multiple(validator: Any, divisor: float, instance: Any, _schema: Any) -> Any:
    """jsonschema divides floats, by which 0.07 is no multiple of 0.01."""
    if validator.is_type(instance, "number") and Fraction(repr(instance)) % Fraction(repr(divisor)):
        yield ValidationError(f"{instance} is not a multiple of {divisor}")


Validator = validators.extend(Draft202012Validator, {"multipleOf": check_multiple})


class Generator(random.Random):
    def create_schema(self, depth: int, may_refer: bool = False) -> Any:
        if may_refer and self.random() < 0.2:
            return self.choice([True, False, {"$ref": "#"}, {"$ref": "#/$defs/%E5%90%8D"}, {"$ref": "#/$defs/名"}])
        kind = self.choice(TYPES if depth else TYPES[:5])
        schema: dict[str, Any] = self.choices([{"type": kind}, {"type": list({kind: 0, "null": 0})}, {}], [7, 1, 2])[0]
        for keyword, create_value in self.list_keywords(kind, depth - 1).items():
            if self.random() < (0.8 if keyword == "properties" else 0.25):
                schema[keyword] = create_value()
        if self.random() < 0.1:
            schema["enum"] = self.sample([*SCALARS, [1, "a"], {"a": [2**63 - 1]}, {}], 12)
        if depth and self.random() < 0.3:
            keyword = self.choice(["allOf", "anyOf", "anyOf", "oneOf"])
            options = [self.create_schema(depth - 1) for _ in range(2)]
            schema = {keyword: options} if self.random() < 0.5 else schema | {keyword: options}
        return dict(self.sample(list(schema.items()), len(schema)))

    def list_keywords(self, kind: str, depth: int) -> dict[str, Any]:
        def create_member() -> Any:
            return self.create_schema(depth, may_refer=True)

        def select(values: Any) -> Any:
            return lambda: self.choice(values)

        if kind in ("integer", "number"):
            bounds = dict.fromkeys(["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"], select(BOUNDS))
            return bounds | {"multipleOf": select(DIVISORS)}
        if kind == "string":
            lengths = {"minLength": select([1, 2, 5]), "maxLength": select([0, 2, 5, 40, 2**53 - 1])}
            return lengths | {"pattern": select(PATTERNS), "format": select(FORMATS)}
        if kind == "array":
            counts = {"minItems": select([1, 2, 3]), "maxItems": select([0, 1, 2, 20, 2**53 - 1])}
            return counts | {"items": create_member, "prefixItems": lambda: [create_member(), create_member()]}
        if kind == "object":
            return {
                "properties": lambda: {name: create_member() for name in self.sample(NAMES, 3)},
                "required": lambda: self.sample(NAMES, self.randint(1, 2)),
                "additionalProperties": lambda: self.choice([False, create_member()]),
                "patternProperties": lambda: {pattern: create_member() for pattern in self.sample(PATTERNS, 2)},
                "propertyNames": select([{"pattern": "^[a-z]"}, {"enum": NAMES[:4]}, {"maxLength": 2}]),
                "minProperties": select([1, 2, 3]),
                "maxProperties": select([0, 1, 2, 4]),
            }
        return {}

    def create_document(self) -> Any:
        definition = self.create_schema(1)
        if self.random() < 0.5:
            return self.create_schema(2) | {"$defs": {"名": definition}}
        keywords = self.list_keywords("object", 1)
        merged = [{key: create() for key, create in self.sample(list(keywords.items()), 2)} for _ in range(2)]
        return {"type": "object", "allOf": merged[: self.randint(1, 2)], "$defs": {"名": definition}}


class Color(enum.IntEnum):
    RED = 2**63 - 1


class Cat(pydantic.BaseModel):
    kind: Literal["cat"] = "cat"
    color: Color


class Dog(pydantic.BaseModel):
    kind: Literal["dog"] = "dog"
    friends: list["Dog"] = pydantic.Field(max_length=1)


class Record(pydantic.BaseModel):
    pet: Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]
    probability: float = pydantic.Field(gt=0, lt=1)
    created: datetime.datetime | None
    scores: dict[Literal["x", "y"], pydantic.PositiveInt]
    pair: tuple[uuid.UUID, ipaddress.IPv6Address]
    identifier: pydantic.UUID4
    url: pydantic.HttpUrl
    path: pathlib.Path
    content: bytes


def main() -> None:
    if sys.argv[1] == "generate":
        generator = Generator(int(sys.argv[2]))
        for schema in [Record.model_json_schema(), *(generator.create_document() for _ in range(int(sys.argv[3])))]:
            validator = Validator(schema, format_checker=Draft202012Validator.FORMAT_CHECKER)
            print(json.dumps({"schema": schema, "scalars": [[value, validator.is_valid(value)] for value in SCALARS]}))
        return
    for case in map(json.loads, sys.stdin.buffer):
        # Where a format contradicts a pattern, the pattern is enforced.
        has_pattern = '"pattern"' in json.dumps(case["schema"])
        format_checker = None if has_pattern else Draft202012Validator.FORMAT_CHECKER
        validator = Validator(case["schema"], format_checker=format_checker)
        for output in case["outputs"]:
            if error := next(validator.iter_errors(json.loads(output)), None):
                print(json.dumps({"error": error.message, "output": output, "schema": case["schema"]}))


if __name__ == "__main__":
    main()
