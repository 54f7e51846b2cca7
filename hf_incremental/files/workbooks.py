"""Excel and OpenDocument workbooks."""

from pathlib import Path

from python_calamine import CalamineError, CalamineWorkbook

from hf_incremental.errors import DataError
from hf_incremental.files.grids import table_from_grid
from hf_incremental.files.roles import roles_named
from hf_incremental.files.table import Request, Table, check_fits_in_memory


def read_workbook(path: Path, request: Request) -> Table:
    """The sheet with the text and label columns; cover sheets and notes are passed over."""
    check_fits_in_memory(str(path), path.stat().st_size, "a workbook")
    try:
        with CalamineWorkbook.from_path(path) as book:
            grids = {
                name: book.get_sheet_by_name(name, load_merged_cells=False).iter_rows() for name in book.sheet_names
            }
    except CalamineError as error:
        raise DataError(f"{path} is not a readable workbook ({error}). Save it again, or export it as CSV.") from None
    sheets = {
        sheet: table_from_grid(f"{path}, sheet {sheet!r}", enumerate(grid, 1), request) for sheet, grid in grids.items()
    }
    if not request.options.split:
        fit = {sheet: (roles_named(t.columns, request), bool(t.columns)) for sheet, t in sheets.items()}
        sheets = {sheet: table for sheet, table in sheets.items() if fit[sheet] == max(fit.values())}
    return sheets[request.choose_split(str(path), sheets, "sheet")]
