import pytest
import torch

from hf_incremental.ssfn.triangle import Triangle

SIZES = [1, 3, 384, 385, 1000]


def dense(triangle):
    matrix = triangle.like.new_zeros(len(triangle), len(triangle))
    matrix[tuple(torch.tril_indices(*matrix.shape))] = triangle.packed()
    return matrix.double()


def close(found, expected, tolerance=1e-4):
    assert (found.double() - expected).norm() <= tolerance * expected.norm()


@pytest.mark.parametrize("size", SIZES)
def test_packing_keeps_each_row_up_to_the_diagonal(size):
    matrix = torch.randn(size, size, generator=torch.Generator().manual_seed(size))
    packed = torch.cat([row[: index + 1] for index, row in enumerate(matrix)])
    assert torch.equal(Triangle.of(matrix).packed(), packed)
    assert torch.equal(dense(Triangle.unpacked(packed, size)), matrix.tril().double())


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("outputs", [2, 200])
def test_sums_factors_and_solutions_equal_torchs_own(size, outputs):
    torch.manual_seed(size)
    rows, scale, values = torch.randn(2 * size, size), torch.rand(size) + 0.5, torch.randn(size, outputs)
    gram = Triangle.zeros(size, rows)
    gram.add_products(rows, 1)
    gram.add_products(rows, 2, reduced_precision=True)
    gram = Triangle.unpacked(gram.packed(), size).plus(Triangle.of(rows.T @ rows), -2)
    expected = rows.double().T @ rows.double()
    close(dense(gram), expected.tril())
    for nodes in {size, (size + 1) // 2}:
        lower = torch.linalg.cholesky(expected * scale * scale[:, None] + 0.5 * torch.eye(size))[:nodes, :nodes]
        for factor in (gram.cholesky(scale, 0.5).leading(nodes), gram.leading(nodes).cholesky(scale[:nodes], 0.5)):
            close(dense(factor), lower)
            close(factor.solve(values[:nodes]), lower.inverse() @ values[:nodes].double())
            close(factor.solve_transposed(values[:nodes]), lower.inverse().T @ values[:nodes].double())
    gram.panels[-1][-1, -1] = -1
    assert gram.cholesky(scale, 0.0) is None
