"""Random requests for items, mostly valid. Few keys and attributes are used, so that requests meet."""

from base64 import b64encode

from tests.support.dynamodb import definition, index

TABLES = {
    "simple": definition("simple"),
    "sorted": definition(
        "sorted",
        ("pk", "sk"),
        {"sk": "N", "gn": "N", "gb": "B"},
        GlobalSecondaryIndexes=[
            index("all", "gs", "gn"),
            index("keys", "gn", projection="KEYS_ONLY"),
            index("some", "gs", "gb", projection="INCLUDE", included=["a", "m"]),
        ],
        LocalSecondaryIndexes=[index("local", "pk", "gs", projection="INCLUDE", included=["b"])],
    ),
    "binary": definition("binary", ("pk", "sk"), {"pk": "N", "sk": "B"}),
    "texts": definition("texts", ("pk", "sk"), {"pk": "B"}),
}

STRINGS = ["a", "ab", "abc", "b", "B", "a\0", "é", "日本", "😀", "\uffff", "S", "NS", "0"]
NUMBERS = [
    "0",
    "1",
    "2",
    "10",
    "-1",
    "-1.5",
    "1.50",
    "0.001",
    "1e2",
    "-0",
    "007",
    "9" * 38,
    "1E-130",
    "9.9e125",
    ".5",
]
BYTES = [b"a", b"ab", b"\x00", b"\x00\x01", b"\xff", b"\xff\x00", b"\x01"]
BAD_VALUES = [
    *({"N": text} for text in ["", "x", "1e126", "1e-131", "1" * 39, "NaN", "1 ", "0x10", "1e"]),
    {},
    {"S": "a", "N": "1"},
    {"SS": []},
    {"NS": []},
    {"BS": []},
    {"SS": ["a", "a"]},
    {"NS": ["1", "1.0"]},
    {"S": 1},
    {"L": {}},
    {"B": "!"},
]
NAMES = ["a", "b", "c", "l", "m", "n", "ss", "gs", "gn", "gb"]
USUAL_TYPES = {"l": "L", "m": "M", "n": "N", "ss": "SS", "gs": "S", "gn": "N", "gb": "B"}
TYPES = ["S", "S", "N", "N", "B", "BOOL", "NULL", "SS", "NS", "BS", "L", "M"]
OPERATORS = [
    "EQ",
    "NE",
    "LE",
    "LT",
    "GE",
    "GT",
    "BETWEEN",
    "IN",
    "NULL",
    "NOT_NULL",
    "CONTAINS",
    "NOT_CONTAINS",
    "BEGINS_WITH",
]
JUNK = [
    "(",
    ")",
    ",",
    "AND",
    "OR",
    "NOT",
    "=",
    "+",
    ".",
    "[",
    "]",
    "#zz",
    ":zz",
    "name",
    "size",
    "SET",
    "1",
    "$",
]


class Generator:
    def __init__(self, rng):
        self._rng = rng
        self._names, self._values = {}, {}

    def request(self):
        """The name of an operation, and its request."""
        weights = {
            "PutItem": 20,
            "UpdateItem": 30,
            "DeleteItem": 4,
            "GetItem": 6,
            "Query": 16,
            "Scan": 10,
            "BatchGetItem": 3,
            "BatchWriteItem": 3,
            "TransactGetItems": 2,
            "TransactWriteItems": 6,
        }
        (name,) = self._rng.choices(list(weights), weights.values())
        request = getattr(self, f"_{name}")()
        if self._chance(0.25):
            request["ReturnConsumedCapacity"] = self._pick(["TOTAL", "INDEXES", "NONE"], "ALL")
        return name, request

    def expression(self, language):
        """Its text, with the names and values that it uses."""
        return self._with_substitutions(lambda: {"text": self._garbled(getattr(self, f"_{language}")())})

    def value(self, kind=None, depth=0):
        rng = self._rng
        if self._chance(0.002):
            return rng.choice(BAD_VALUES)
        match kind := kind or rng.choice(TYPES[: -2 if depth > 1 else None]):
            case "S" | "N" | "B":
                return {kind: "" if kind != "N" and self._chance(0.01) else self._scalar(kind)}
            case "SS" | "NS" | "BS":
                members = {self._scalar(kind[0]) for _ in range(rng.randint(1, 3))}
                return {kind: sorted(members)}
            case "L":
                return {kind: [self.value(depth=depth + 1) for _ in range(rng.randint(0, 4))]}
            case "M":
                return {kind: self._attributes(["a", "b", "l", "m", "n"], depth + 1)}
        return {kind: kind == "NULL" or self._chance(0.5)}

    def _chance(self, share):
        return self._rng.random() < share

    def _pick(self, valid, invalid):
        return invalid if self._chance(0.01) else self._rng.choice(valid)

    def _scalar(self, kind, few=None):
        chosen = self._rng.choice({"S": STRINGS, "N": NUMBERS, "B": BYTES}[kind][:few])
        return b64encode(chosen).decode() if kind == "B" else chosen

    def _attributes(self, names, depth=0):
        chosen = [
            name for name in names if self._chance(0.65 if depth < 2 else 0.2) and (depth < 3 or name in "ab")
        ]
        return {name: self._value_for(name, depth) for name in chosen}

    def _value_for(self, name, depth=0):
        kind = USUAL_TYPES.get(name) if self._chance(0.985 if name.startswith("g") else 0.85) else None
        return {kind: self._scalar(kind, 4)} if kind and name.startswith("g") else self.value(kind, depth)

    def _table(self):
        return self._rng.choice(["simple", "sorted", "sorted", "sorted", "binary", "texts"])

    def _types(self, table):
        return {it["AttributeName"]: it["AttributeType"] for it in TABLES[table]["AttributeDefinitions"]}

    def _key_value(self, table, name):
        kind = self._types(table)[name]
        return (
            self.value()
            if self._chance(0.004)
            else {kind: self._scalar(kind, {"pk": 2, "sk": 9}.get(name, 4))}
        )

    def _key(self, table):
        names = [it["AttributeName"] for it in TABLES[table]["KeySchema"]]
        key = {name: self._key_value(table, name) for name in names if not self._chance(0.003)}
        return key | ({"c": self.value()} if self._chance(0.003) else {})

    def _item(self, table):
        padding = {"pad": {"S": "x" * self._rng.choice([1000, 4000, 9000])}} if self._chance(0.05) else {}
        return self._attributes(NAMES) | padding | self._key(table)

    def _with_substitutions(self, build):
        self._names, self._values = {}, {}
        request = build()
        if self._chance(0.005):
            self._rng.choice([self._name, self._constant])("a")
        given = {"ExpressionAttributeNames": self._names, "ExpressionAttributeValues": self._values}
        return request | {name: its for name, its in given.items() if its}

    def _name(self, name):
        self._names[f"#{name}"] = name
        return f"#{name}"

    def _constant(self, name=None, value=None):
        self._values[key := f":v{len(self._values)}"] = value or self._value_for(name or "a")
        return key

    def _typed(self, *kinds):
        return self._constant(value=self.value(self._rng.choice(kinds) if self._chance(0.97) else None))

    def _path(self, name=None):
        rng = self._rng
        name = name or ("pk" if self._chance(0.01) else rng.choice(NAMES))
        text = self._name(name) if self._chance(0.2) else name
        while self._chance(0.6 if name in "lm" else 0.03):
            if (name == "l") != self._chance(0.05):
                text, name = f"{text}[{rng.randint(0, 4)}]", rng.choice("aaalm")
            else:
                name = rng.choice("ablmn")
                text += "." + (self._name(name) if self._chance(0.2) else name)
        return text

    def _garbled(self, text):
        if not self._chance(0.04):
            return text
        words = text.split(" ")
        at = self._rng.randrange(len(words))
        words[at : at + self._rng.randint(0, 1)] = self._rng.sample(JUNK, self._rng.randint(0, 1))
        return " ".join(words)

    def _condition(self, depth=0):
        rng, draw = self._rng, self._rng.random()
        if depth < 3 and draw < 0.35:
            parts = [self._condition(depth + 1) for _ in range(2)]
            text = (
                f" {rng.choice(['AND', 'OR', 'or'])} ".join(parts)
                if draw < 0.27
                else f"NOT {self._enclosed(parts)}"
            )
            return f"({text})" if self._chance(0.4) else text
        name = rng.choice(NAMES)
        kind = USUAL_TYPES.get(name) if USUAL_TYPES.get(name) in ("S", "N", "B") else rng.choice("SNB")
        return rng.choice(
            [
                lambda: f"{self._path(name)} {rng.choice(['=', '<>'])} {self._constant(name)}",
                lambda: f"{self._path(name)} {rng.choice(['<', '<=', '>', '>='])} {self._typed(kind)}",
                lambda: f"{self._path()} {rng.choice(['=', '<>', '<', '>='])} {self._path()}",
                lambda: f"size({self._path()}) {rng.choice(['=', '<>', '<', '>='])} {self._typed('N')}",
                lambda: f"{self._path(name)} BETWEEN {self._bounds(kind)}",
                lambda: (
                    f"{self._path(name)} IN "
                    f"({', '.join(self._constant(name) for _ in range(rng.randint(1, 4)))})"
                ),
                lambda: f"attribute_exists({self._path()})",
                lambda: f"attribute_not_exists({self._path()})",
                lambda: (
                    f"attribute_type({self._path()}, {self._constant(value={'S': self._pick(TYPES, 'X')})})"
                ),
                lambda: f"begins_with({self._path()}, {self._typed('S', 'B')})",
                lambda: f"contains({self._path()}, {self._typed('S', 'S', 'N', 'B', 'BOOL', 'L')})",
            ]
        )()

    def _enclosed(self, parts):
        return f"({' AND '.join(parts)})"

    def _ordered_pair(self, kind):
        pool = {"S": sorted(STRINGS), "N": sorted(NUMBERS, key=float), "B": sorted(BYTES)}[kind]
        pair = [
            pool[at] for at in sorted(self._rng.choices(range(len(pool)), k=2), reverse=self._chance(0.05))
        ]
        return [{kind: b64encode(it).decode() if kind == "B" else it} for it in pair]

    def _bounds(self, kind):
        return " AND ".join(self._constant(value=bound) for bound in self._ordered_pair(kind))

    def _projection(self):
        return ", ".join(
            self._path(name) for name in self._rng.choices(NAMES + ["l", "m"] * 2, k=self._rng.randint(1, 3))
        )

    def _update(self):
        rng, sections = self._rng, {}
        for name in rng.sample(NAMES + ["l", "m"] * 2, rng.randint(1, 3)):
            section = rng.choice(
                ["SET"] * 5 + ["REMOVE"] * 2 + ["ADD", "DELETE"] * (1 + 4 * (name in ("n", "ss")))
            )
            operands = {
                "SET": lambda name=name: f" = {self._new_value(name)}",
                "REMOVE": lambda: "",
                "ADD": lambda name=name: (
                    " " + self._typed(*(["SS"] if name == "ss" else ["N", "N", "N", "NS"]))
                ),
                "DELETE": lambda: " " + self._typed("SS", "SS", "NS", "BS"),
            }
            sections.setdefault(section, []).append(self._path(name) + operands[section]())
        return " ".join(f"{section} {', '.join(actions)}" for section, actions in sections.items())

    def _new_value(self, name):
        return self._rng.choice(
            [
                *[lambda: self._constant(name)] * 5,
                self._path,
                lambda: f"if_not_exists({self._path(name)}, {self._constant(name)})",
                lambda: f"{self._path('n')} {self._rng.choice('+-')} {self._typed('N')}",
                lambda: f"if_not_exists(n, {self._typed('N')}) + {self._typed('N')}",
                lambda: f"list_append({self._path('l')}, {self._typed('L')})",
                lambda: f"list_append({self._typed('L')}, if_not_exists(l, {self._typed('L')}))",
            ]
        )()

    def _older_test(self, name):
        operator = self._pick(OPERATORS, "LIKE")
        kind = self._rng.choice("SB" if operator == "BEGINS_WITH" else "SNB") if self._chance(0.95) else None
        count = self._pick([{"NULL": 0, "NOT_NULL": 0, "IN": 3}.get(operator, 1)], 2)
        values = [
            self._value_for(name) if operator in ("EQ", "NE") else self.value(kind) for _ in range(count)
        ]
        if operator == "BETWEEN":
            values = self._ordered_pair(kind or "S")
        return {"ComparisonOperator": operator} | ({"AttributeValueList": values} if values else {})

    def _older_tests(self, parameter):
        tests = {
            name: self._older_test(name) for name in self._rng.sample(NAMES[:7], self._rng.randint(1, 2))
        }
        if parameter == "Expected" and self._chance(0.4):
            tests["a"] = self._rng.choice(
                [
                    {"Exists": False},
                    {"Value": self.value()},
                    {"Exists": True, "Value": self.value()},
                    {"Exists": True},
                ]
            )
        joins = self._chance(0.5 if len(tests) > 1 else 0.03)
        return {parameter: tests} | (
            {"ConditionalOperator": self._pick(["AND", "OR"], "XOR")} if joins else {}
        )

    def _maybe(self, share, parameter, language):
        return {parameter: self._garbled(language())} if self._chance(share) else {}

    def _guard(self, share=0.35):
        returns = {"ReturnValuesOnConditionCheckFailure": self._pick(["ALL_OLD", "NONE"], "ALL_NEW")}
        return self._maybe(share, "ConditionExpression", self._condition) | (
            returns if self._chance(0.3) else {}
        )

    def _write(self, table, own, older, returns):
        request = {"TableName": table, "ReturnValues": self._pick(returns, "ALL_NEW")}
        if self._chance(0.1):
            request["ReturnItemCollectionMetrics"] = "SIZE"
        if self._chance(0.15):
            return request | older() | (self._older_tests("Expected") if self._chance(0.6) else {})
        return request | self._with_substitutions(lambda: own() | self._guard())

    def _PutItem(self):
        table = self._table()
        return self._write(table, dict, dict, ["NONE", "ALL_OLD"]) | {"Item": self._item(table)}

    def _DeleteItem(self):
        table = self._table()
        return self._write(table, dict, dict, ["NONE", "ALL_OLD"]) | {"Key": self._key(table)}

    def _UpdateItem(self):
        def older():
            updates = {}
            for name in self._rng.sample(NAMES, self._rng.randint(1, 2)):
                action = self._rng.choice(["PUT", "PUT", "DELETE", *["ADD"] * 3 * (name in ("n", "l", "ss"))])
                has_value = action != "DELETE" or name == "ss"
                updates[name] = {"Action": action} | ({"Value": self._value_for(name)} if has_value else {})
            return {"AttributeUpdates": updates}

        table, returns = (
            self._table(),
            ["NONE", "ALL_OLD", "ALL_NEW", "ALL_NEW", "UPDATED_OLD", "UPDATED_NEW"],
        )
        request = self._write(
            table, lambda: self._maybe(0.98, "UpdateExpression", self._update), older, returns
        )
        return request | {"Key": self._key(table)}

    def _selection(self):
        if self._chance(0.1):
            return {"AttributesToGet": self._rng.choices(NAMES, k=2)}
        return self._with_substitutions(lambda: self._maybe(0.6, "ProjectionExpression", self._projection))

    def _GetItem(self):
        table = self._table()
        return {
            "TableName": table,
            "Key": self._key(table),
            "ConsistentRead": self._chance(0.5),
        } | self._selection()

    def _read(self, own, older, filter_name):
        rng, table = self._rng, self._table()
        indexes = [
            *TABLES[table].get("GlobalSecondaryIndexes", ()),
            *TABLES[table].get("LocalSecondaryIndexes", ()),
        ]
        source = rng.choice(indexes) if indexes and self._chance(0.65) else TABLES[table]
        keys = [it["AttributeName"] for it in source["KeySchema"]]
        request = {"TableName": table} | ({"IndexName": source["IndexName"]} if "IndexName" in source else {})
        if self._chance(0.15):
            request["Select"] = self._pick(
                ["COUNT", "ALL_ATTRIBUTES", "ALL_PROJECTED_ATTRIBUTES"], "SPECIFIC_ATTRIBUTES"
            )
        if self._chance(0.4):
            request["Limit"] = self._pick([1, 2, 3, 10], 0)
        if self._chance(0.1):
            request["ConsistentRead"] = True
        if self._chance(0.15):
            return (
                request | older(table, keys) | (self._older_tests(filter_name) if self._chance(0.6) else {})
            )
        return request | self._with_substitutions(
            lambda: (
                own(table, keys)
                | self._maybe(0.5, "FilterExpression", self._condition)
                | self._maybe(0.2, "ProjectionExpression", self._projection)
            )
        )

    def _Query(self):
        def own(table, keys):
            parts = [
                f"{keys[0]} {self._pick('=', '<')} {self._constant(value=self._key_value(table, keys[0]))}"
            ]
            if keys[1:] and self._chance(0.7):
                name, kind = self._pick(keys[1:], "a"), self._types(table)[keys[1]]
                tests = [
                    *[lambda: f"{name} {self._pick(['=', '<', '<=', '>', '>='], '<>')} {self._typed(kind)}"]
                    * 3,
                    lambda: f"{name} BETWEEN {self._bounds(kind)}",
                    lambda: f"begins_with({name}, {self._typed(kind)})",
                ]
                parts.insert(self._rng.randint(0, 1), self._rng.choice(tests)())
            return {"KeyConditionExpression": self._garbled(f" {self._pick(['AND'], 'OR')} ".join(parts))}

        def older(table, keys):
            operators = ["EQ", self._pick(["EQ", "LT", "LE", "GT", "GE", "BEGINS_WITH"], "NE")]
            named = zip(keys, operators[: self._rng.randint(1, 2)], strict=False)
            tests = {
                name: {"ComparisonOperator": it, "AttributeValueList": [self._key_value(table, name)]}
                for name, it in named
            }
            return {"KeyConditions": tests}

        return self._read(own, older, "QueryFilter") | {"ScanIndexForward": self._chance(0.6)}

    def _Scan(self):
        return self._read(lambda *_: {}, lambda *_: {}, "ScanFilter")

    def _some_tables(self):
        return sorted({self._table() for _ in range(self._rng.randint(1, 2))})

    def _BatchGetItem(self):
        def part(table):
            return {"Keys": [self._key(table) for _ in range(self._rng.randint(1, 3))]} | self._selection()

        return {"RequestItems": {table: part(table) for table in self._some_tables()}}

    def _BatchWriteItem(self):
        def write(table):
            is_put = self._chance(0.8)
            return (
                {"PutRequest": {"Item": self._item(table)}}
                if is_put
                else {"DeleteRequest": {"Key": self._key(table)}}
            )

        tables = self._some_tables()
        return {"RequestItems": {it: [write(it) for _ in range(self._rng.randint(1, 3))] for it in tables}}

    def _TransactGetItems(self):
        def get(table):
            projection = self._with_substitutions(
                lambda: self._maybe(0.4, "ProjectionExpression", self._projection)
            )
            return {"Get": {"TableName": table, "Key": self._key(table)} | projection}

        return {"TransactItems": [get(self._table()) for _ in range(self._rng.randint(1, 3))]}

    def _TransactWriteItems(self):
        def step(table):
            kind = self._rng.choice(["Put", "Update", "Update", "Delete", "ConditionCheck"])
            target = {"Item": self._item(table)} if kind == "Put" else {"Key": self._key(table)}
            expressions = self._with_substitutions(
                lambda: (
                    self._maybe(kind == "Update", "UpdateExpression", self._update)
                    | self._guard(1 if kind == "ConditionCheck" else 0.25)
                )
            )
            return {kind: {"TableName": table} | target | expressions}

        return {"TransactItems": [step(self._table()) for _ in range(self._rng.randint(1, 3))]}
