from serve_app.cli.tables import print_table


def test_columns_line_up_under_wide_characters_and_a_cell_is_one_harmless_line(capsys):
    print_table(["NAME", "NOTE"], [["模型一", "a\n\x1b[2Jb"], ["m", 2]])
    assert capsys.readouterr().out.splitlines() == ["NAME    NOTE", "模型一  a [2Jb", "m       2"]
