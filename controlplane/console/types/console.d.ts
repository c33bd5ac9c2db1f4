// The types that every page uses.

/** Anything that can be drawn: text, an element, a list of those, or nothing. */
type View = import("vue").VNodeChild;

/** The inputs of a page, as its address holds them. */
type Query = Record<string, string | undefined>;

/** JSON whose shape only a schema knows. */
type Json = any;

/** An event whose `target` is the control that got it. */
type ControlEvent = Event & { target: HTMLInputElement };
