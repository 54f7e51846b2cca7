import pytest
import torch

from hf_incremental.ssfn.products import cholesky_in_place, inner


@pytest.mark.parametrize("size", [3, 384, 1000])
def test_products_and_factors_equal_torchs_own(size):
    rows = torch.randn(size, 2 * size)
    gram = inner(rows, rows)
    torch.testing.assert_close(gram.double(), rows.double() @ rows.double().T, atol=1e-2, rtol=0)
    factor = gram.tril()
    assert cholesky_in_place(factor)
    torch.testing.assert_close(factor.tril().double(), torch.linalg.cholesky(gram.double()), atol=1e-3, rtol=0)
    gram[-1, -1] = -1
    assert not cholesky_in_place(gram)
