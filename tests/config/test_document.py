import pytest

from dbx_lib.config.document import apply_overrides, expand_variables, read_document
from dbx_lib.errors import InputError


@pytest.fixture
def read(tmp_path):
    def read(content):
        path = tmp_path / "experiment.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_document(str(path))

    return read


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize(
    ("mark", "encoding"),
    [("", "utf-8"), ("\ufeff", "utf-8"), ("\ufeff", "utf-16-le"), ("\ufeff", "utf-16-be")],
)
def test_a_long_file_is_read_to_its_end_as_editors_save_it(read, mark, encoding, newline):
    lines = ["name: café", *["# " + "é" * 70] * 500, "epochs: 3", ""]
    assert read((mark + newline.join(lines)).encode(encoding)) == {"name": "café", "epochs": 3}


def test_a_path_keeps_the_spelling_of_its_accents(read):
    assert read("a: cafe\u0301\nb: caf\u00e9") == {"a": "cafe\u0301", "b": "caf\u00e9"}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a: 1\nb: 2\na: 3\n", "line 3 .* 'a' is given twice"),
        ("a:\n\tb: 1\n", "line 2 is not valid YAML"),
        ("a: !!python/name:os.getcwd\n", "line 1 is not valid YAML"),
        ("", "must hold `key: value` lines"),
        ("- a\n", "must hold `key: value` lines"),
        ("name: café".encode("cp1252"), "UTF-8"),
    ],
)
def test_a_bad_file_is_named_with_the_cause(read, content, message):
    with pytest.raises(InputError, match=rf"experiment\.yaml.*{message}"):
        read(content)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(InputError, match=r"Cannot read .*gone\.yaml: No such file"):
        read_document(str(tmp_path / "gone.yaml"))


def test_a_name_that_looks_like_a_date_stays_text(read):
    assert read("a: 2024-05-01\nb: 2024-31-12") == {"a": "2024-05-01", "b": "2024-31-12"}


def test_a_name_that_looks_like_a_number_or_a_switch_stays_text(read):
    text = "a: [007, 2024_01_05, 1.10, 12:30, 7, 0.5]\nb: {yes: 1, no: 0}"
    assert read(text) == {
        "a": ["007", "2024_01_05", "1.10", "12:30", 7, 0.5],
        "b": {"yes": 1, "no": 0},
    }


def test_a_merged_anchor_is_overridden_without_touching_its_origin(read):
    document = read("a: &data {x: 1, y: {z: 2}}\nb: {<<: *data, x: 3}")
    apply_overrides(document, ["b.y.z=4"])
    assert document == {"a": {"x": 1, "y": {"z": 2}}, "b": {"x": 3, "y": {"z": 4}}}


def test_variables_expand_even_inside_braces(read, monkeypatch):
    monkeypatch.setenv("PETS", "/data/a: #b")
    monkeypatch.delenv("UNSET", raising=False)
    document = read("# ${env:UNSET}\na: {b: ${env:PETS}/images, c: [${env:UNSET, 4}]}")
    assert expand_variables(document) == {"a": {"b": "/data/a: #b/images", "c": ["4"]}}


def test_an_unset_variable_is_named(monkeypatch):
    monkeypatch.delenv("PETS", raising=False)
    with pytest.raises(InputError, match="variable PETS, which is not set"):
        expand_variables({"a": "${env:PETS}"})


def test_overrides_reach_mappings_lists_and_new_keys():
    document = {"a": {"b": 1}, "list": [{"p": 1}], "map": {255: 1}, "none": None}
    overrides = ["a.b=[2, 3]", "list.0.p=null", "map.255=0", "none.x=true", "new.url=s3://b?k=v"]
    apply_overrides(document, overrides)
    assert document == {
        "a": {"b": [2, 3]},
        "list": [{"p": None}],
        "map": {255: 0},
        "none": {"x": True},
        "new": {"url": "s3://b?k=v"},
    }


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("epochs", "write it as key.sub=value"),
        ("epochs=[1", "not valid YAML"),
        ("epochs.x=1", "3 has no 'x'"),
        ("augment.1=a", "has no '1'"),
    ],
)
def test_a_bad_override_is_explained(override, message):
    with pytest.raises(InputError, match=message):
        apply_overrides({"epochs": 3, "augment": ["random_flip"]}, [override])


def aliases(levels, body):
    return "a0: &a0 {k: x}\n" + "".join(
        f"a{n + 1}: &a{n + 1} {body.replace('@', f'*a{n}')}\n" for n in range(levels)
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a: " + "[" * 100_000, "more than 50 levels"),
        (aliases(200, "[@]"), "more than 50 levels"),
        (aliases(40, "[@, @, @]"), "more than 1,000,000 values"),
        (aliases(20, "{<<: [@, @, @]}"), "more than 1,000,000 values"),
        ("a: &a [*a]", "contains itself"),
        ("#" * 5_000_000, "over 4 MiB"),
        (f"a: &a {'x' * 1000}\nb: [{'*a, ' * 20_000}]", "more than 16,777,216 characters"),
        (f"a: &a ${{env:A,{'x' * 10**5}}}\nb: [{'*a, ' * 200}]", "than 16,777,216 characters"),
    ],
    ids=["deep", "deep by aliases", "laughs", "merges", "circle", "large", "text", "variable"],
)
def test_a_document_past_the_limits_is_refused(tmp_path, text, message):
    (path := tmp_path / "a.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        read_document(str(path))


@pytest.mark.parametrize(
    ("text", "advice"), [("a:\n\tb: 1", "not tabs"), ("a:\u00a01\nb: 2", "no-break spaces")]
)
def test_a_character_that_cannot_be_seen_is_named(read, text, advice):
    with pytest.raises(InputError, match=advice):
        read(text)
