from runback.cli.styled import Text


def test_each_piece_keeps_its_colour_when_the_text_is_split_or_shortened():
    text = Text("one\ntwo", "bold red") + " 退款 " + Text("three", "dim")
    first, second = text.lines()
    assert first.render(has_colour=True) == "\x1b[1;31mone\x1b[0m"
    assert second.width == 14
    assert second.shortened(14) is second
    assert second.shortened(12).render(has_colour=True) == (
        "\x1b[1;31mtwo\x1b[0m 退款 \x1b[2mth…\x1b[0m"
    )
    assert second.shortened(6).render(has_colour=False) == "two  …"


def test_a_tab_becomes_spaces_up_to_the_next_eighth_column():
    text = Text("退\ta", "dim") + "b\tc\n\td"
    assert text.render(has_colour=False) == "退      ab      c\n        d"
