"""Problems as people type and save them."""

import re

import pytest

from jax_cutlass.cli import options
from jax_cutlass.cli.problems import Gemm

PLAIN = "m,n,k,dtype,alpha\n16,4096,1024,bf16,0.5\n128,768,50257,float32,\n"
WANTED = [Gemm(16, 4096, 1024, alpha=0.5), Gemm(128, 768, 50257, dtype="float32")]


@pytest.fixture
def read(tmp_path):
    def read(content, **given):
        (tmp_path / "shapes.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
        return list(options.problems_of({"file": tmp_path / "shapes.csv", **given}))

    return read


@pytest.mark.parametrize(
    "content",
    [
        PLAIN,
        PLAIN.upper(),
        PLAIN + "#32,64,128,bf16,\n# Is that all?\n",
        PLAIN.replace(",", " , "),
        PLAIN.replace(",", ";").replace(".", ","),
        PLAIN.replace(",", "\t"),
        PLAIN.replace("\n", "\r\n").encode("utf-8-sig"),
        PLAIN.replace("\n", "\r"),
        PLAIN.replace("\n", "\n\n,,,,\n"),
        ("Größen; m, n and k\n\n" + PLAIN).encode("cp1252"),
        "sep=;\n" + PLAIN.replace(",", ";").replace("4096", "4.096").replace("50257", "50 257"),
        PLAIN.replace("4096", '"4,096" ').replace("128", "128.0").replace("\n", ",\n") + "# the end",
        ',K,Name,N,M,Alpha,DType\n0,1024,"up, first",4096,16,5e-1,BFloat16\n1,50257,head,768,128,1,fp32',
    ],
)
def test_each_spelling_gives_the_same_problems(read, content):
    assert read(content) == WANTED


@pytest.mark.parametrize(
    "content, message",
    [
        ("", "no line names the columns m, n, k"),
        ("16,32,64\n", "no line names the columns m, n, k"),
        ("title\nm,n,k\n\n", "line 2: no problem follows"),
        ("m,n,k,M\n1,2,3,4", "line 1: two columns are named m"),
        (PLAIN.encode("utf-16"), "save the file as UTF-8 if it is in UTF-16"),
        (PLAIN.encode("utf-16-be"), "save the file as UTF-8 if it is in UTF-16"),
        ("name,m,n,k\nup,1,2,3\nTotal,1,2,3", "line 3: the row 'Total' may be a sum of the others"),
        ("m,n,k\n1,2,3\n#DIV/0!,2,3", "line 3: m='#DIV/0!' is not allowed"),
        ("m,n,k\n1,2,3\n#N/A,2,3", "line 3: m='#N/A' is not allowed"),
        ("m,n,k\n\n1,2,3\n1,x,3", "line 4: n='x' is not allowed: use a whole number from 1"),
        ("m,n,k\n1,0,3", "line 2: n='0' is not allowed"),
        ("m,n,k\n1,2.5,3", "line 2: n='2.5' is not allowed"),
        ("m,n,k\n1,2", "line 2: k is empty"),
        ("m,n,k,batch\n4,096,24,72", "line 2: n='096' starts with 0"),
        ("m,n,k\n1,4,096,3", "line 2: a cell lies under no column's name"),
        ("m;n;k\n1;4.000;3", "line 2: n='4.000' is ambiguous, since it can mean 4 or 4000"),
        ("m;n;k;alpha\n1;2;3;1,500", "line 2: alpha='1,500' is ambiguous"),
        ('m,n,k,name\n1,2,3,"up\n4,5,6,down', "line 2: it is not CSV"),
        ("m,n,k,dtype\n1,2,3,float", "line 2: dtype='float' is not allowed: use one of bfloat16"),
        ("m,n,k,alpha\n1,2,3,2j", "line 2: alpha=2j is complex, and dtype=bfloat16 is not"),
    ],
)
def test_a_wrong_file_is_told_by_line_and_cause(read, content, message):
    with pytest.raises(ValueError, match=r"shapes\.csv.*" + re.escape(message)):
        read(content)


@pytest.mark.parametrize("name", ["owner", "dtpye", "trans_a"])
def test_an_unknown_column_is_reported(read, name):
    with pytest.warns(UserWarning, match=f"line 1: the column '{name}' is ignored. Known are m, n, k, batch, dtype"):
        assert read(f"#,m,n,k,{name}\n#1,1,2,3,f32") == [Gemm(1, 2, 3)]


def test_options_fill_what_a_file_leaves_open(read):
    found = read(PLAIN, alpha="2,3", dtype="f16")
    assert [(each.dtype, each.alpha) for each in found] == [("bfloat16", 0.5), ("float32", 2), ("float32", 3)]


def test_lists_and_ranges():
    found = options.problems_of({"m": "1, 16:64:x2,100:300:100", "n": "8", "k": "8"})
    assert [each.m for each in found] == [1, 16, 32, 64, 100, 200, 300]
