"""Evaluates a user's SQL condition on rows, in a DuckDB that can reach neither files nor the network."""

import duckdb
import pyarrow as pa

from zsvc.errors import ZsvcError
from zsvc.store import files

_CONFIG: dict = {
    "enable_external_access": False,
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "allow_community_extensions": False,
    "python_enable_replacements": False,  # otherwise a table name could refer to a Python variable
    "temp_directory": "",
}


class SqlCondition:
    """One Boolean expression over the columns of `schema`. The constructor refuses anything else."""

    def __init__(self, text: str, schema: pa.Schema) -> None:
        self._text = text
        self._connection = duckdb.connect(config=_CONFIG)
        self._connection.execute("SET TimeZone = 'UTC'; SET lock_configuration = true")
        try:
            self._expression = duckdb.SQLExpression(text)  # refuses statements, clauses and lists
            relation = self._connection.from_arrow(schema.empty_table())
            relation.filter(self._expression).fetchall()  # refuses aggregates and windows: they would span one batch
            result_types = relation.select(self._expression).types
        except duckdb.BinderException as error:
            raise self._make_error(f"{error}\nThe columns are {', '.join(schema.names)}.") from None
        except duckdb.Error as error:
            raise self._make_error(str(error)) from None
        if result_types != [duckdb.sqltypes.BOOLEAN]:
            raise self._make_error("it must be true or false for each row, such as confidence >= 0.5")

    def evaluate(self, rows: pa.Table) -> pa.ChunkedArray:
        """True, false or null for each row."""
        try:
            return self._connection.from_arrow(rows).select(self._expression).to_arrow_table()[0]
        except duckdb.Error as error:
            raise self._make_error(str(error)) from None

    def _make_error(self, cause: str) -> ZsvcError:
        return ZsvcError(files.redact(f"cannot use the --where condition {self._text!r}: {cause}"))
