import re

from hypothesis import given
from hypothesis import strategies as st

from toolway.catalog import Tool
from toolway.catalog.names import assign_names


def tool(name, source=None):
    return Tool(backend="api", name=name, source=source or name, definition=b"{}")


def test_a_name_that_fits_stays_and_others_are_made_to_fit():
    tools = [tool(name) for name in ("a.b", "a_b", "get-It", "héllo", "订单", "x" * 43, "x" * 44)]
    assign_names(tools)
    dotted, *fitting, long = (tool.listed for tool in tools)
    assert fitting == ["api__a_b", "api__get-It", "api__hello", "api__DingDan", "api__" + "x" * 43]
    assert re.fullmatch("api__a_b_[0-9a-f]{6}", dotted)
    assert re.fullmatch("api__x{36}_[0-9a-f]{6}", long)


def test_stored_names_stay_and_so_does_a_long_name_that_an_admin_chose():
    stored = {"api__h_llo": "héllo", "api__" + "x" * 59: "x" * 59}
    tools = [tool(name) for name in (*stored.values(), "y" * 59)]
    assign_names(tools, stored, renamed={"y" * 59})
    assert [tool.listed for tool in tools] == [*stored, "api__" + "y" * 59]


def test_an_admin_may_give_a_retired_name_to_another_tool():
    given = assign_names([tool("get", source="get_v1")], renamed={"get"})
    successor = tool("get", source="get_v2")
    assign_names([successor], given, renamed={"get"})
    assert successor.listed == "api__get"


NAMES = st.builds(str.__add__, st.sampled_from(["", "x" * 42]), st.text("a._é", min_size=1, max_size=2))


@given(st.lists(st.lists(NAMES, unique=True, max_size=12), max_size=6))
def test_through_any_history_each_name_is_valid_and_belongs_to_one_tool_for_good(history):
    given, pairs = {}, set()
    for names in history:
        tools = [tool(name) for name in names]
        given = assign_names(tools, given)
        pairs |= {(tool.name, tool.listed) for tool in tools}
    assert len(pairs) == len(dict(pairs)) == len({listed for _, listed in pairs})
    assert all(re.fullmatch("[A-Za-z][A-Za-z0-9_-]{0,47}", listed) for _, listed in pairs)
