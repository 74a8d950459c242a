import pytest

from passport.model.extras import require


@pytest.mark.parametrize(
    ("module", "least", "start"),
    [
        ("numpy", "999.1", "this needs numpy 999.1 or later, not "),
        ("absent.part", "1", "this needs absent.part 1"),
    ],
)
def test_a_missing_or_old_library_is_named_in_one_line(module, least, start):
    require("numpy", "1.0", "x")
    with pytest.raises(ImportError) as caught:
        require(module, least, "x")
    message = str(caught.value)
    assert message.startswith(start) and message.endswith("'hardware-passport[x]'") and "\n" not in message
