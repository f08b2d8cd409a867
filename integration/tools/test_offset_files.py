"""`consumer-groups --from-file` reads its CSV as a spreadsheet saves it, or names what is wrong."""

import pytest

from harness.coordinators import Group


@pytest.fixture(scope="module")
def cluster(new_module_cluster):
    cluster = new_module_cluster(size=1)
    cluster.create_topic("t", partitions=2)
    for partition in (0, 1):
        cluster.write("t", [b"x"] * 1300, partition)
    return cluster


@pytest.fixture
def reset(cluster, tmp_path):
    def reset(text, encoding="utf-8"):
        (file := tmp_path / "plan.csv").write_bytes(text.encode(encoding))
        flags = ["--reset-offsets", "--group=g", "--from-file", file, "--export", "--dry-run"]
        return cluster.tool("consumer-groups", *flags, check=False)

    return reset


@pytest.mark.parametrize(
    "text",
    [
        "t;0;7\r\nt;1;1234\r\n",
        "t\t0\t7\rt\t1\t1234\r",
        "t,0,7,\nt,1,1234,\n",
        ",,\nt,0,7\n,,\n\nt,1,1234\n,,\n",
        ",t,0,7\n,t,1,1234\n",
        "topic,partition,offset\nt,0,7\nt,1,1234\n",
        "主题,分区,位移\nt,0,7\nt,1,1234\n",
        "sep=;\nOur offsets;;\nGROUP;TOPIC;PARTITION;NEW-OFFSET\ng;t;0;7\ng;t;1;1234\n",
        "Offset,Note,Partition,Topic\n7,a;b;c,0,t\n1234,,1,t\n",
        '"t","0","7.00"\n"t","1","1,234.00"\n',
        "t;0;7\nt;1;1.234\nt;1;1\u00a0234\n",
    ],
)
def test_a_file_from_a_spreadsheet_gives_the_same_offsets(reset, text):
    assert reset(text).stdout == "t,0,7\nt,1,1234\n\n"


def test_another_groups_lines_are_passed_over_only_if_it_exists(cluster, reset):
    misspelt = reset("g,t,0,7\nG,t,1,8\n")
    assert (misspelt.returncode, misspelt.stdout) == (1, "")
    assert 'the group "G", which does not exist' in misspelt.stderr
    other = Group(cluster)
    assert other.commit("t", 1) == 0
    assert reset(f"g,t,0,7\n{other.id},t,1,8\n").stdout == "t,0,7\n\n"


def test_a_legacy_encoding_matters_only_in_a_groups_name(reset):
    assert reset("主题,分区,位移\nt,0,7\n", "gbk").stdout == "t,0,7\n\n"
    assert "save the file as CSV in UTF-8" in reset("café,t,0,7\n", "latin-1").stderr


def test_excels_unicode_text_gives_the_same_offsets(reset):
    assert reset("t\t0\t7\r\n", "utf-16").stdout == "t,0,7\n\n"


@pytest.mark.parametrize(
    ("text", "line", "cause"),
    [
        ("t,0,1.2E+07\n", 1, "1.2E+07 has an exponent"),
        ("t;0;7\r\n\r\nt;1;1,2E+07\r\n", 3, "1,2E+07 has an exponent"),
        ("t,0,7\nt,1,1,234\n", 2, "more than 3 cells"),
        ("t,0,1.000\n", 1, "thousands or have three decimals"),
        ("t,0,7.5\n", 1, "not a whole number"),
        ("t,0,\nt,1,7\n", 1, "no offset"),
        ("t,0,7\nt,0,8\n", 2, "an earlier line gives t-0 the offset 7"),
        (",t,0,7\nother,t,1,8\n", 1, "no group"),
        ("t;0;7\nt,1,8\n", 1, "no partition"),
    ],
)
def test_a_doubtful_entry_is_refused_with_its_line_and_the_cause(reset, text, line, cause):
    done = reset(text)
    assert (done.returncode, done.stdout) == (1, "")
    assert f"Line {line} of" in done.stderr and cause in done.stderr
