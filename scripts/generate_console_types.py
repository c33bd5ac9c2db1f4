"""Write the admin API's JSON form as TypeScript types, against which tsc checks the console's pages."""

from pathlib import Path

from google.protobuf.descriptor import Descriptor, FieldDescriptor

from toolway.v1 import admin_pb2

TARGET = Path(__file__).resolve().parent.parent / "controlplane/console/types/api.d.ts"
WELL_KNOWN = {"Duration": "string", "Timestamp": "string", "Struct": "Record<string, Json>"}
# Protobuf's JSON form writes 64-bit numbers and bytes as text.
SCALARS = {
    FieldDescriptor.CPPTYPE_BOOL: "boolean",
    FieldDescriptor.CPPTYPE_STRING: "string",
    FieldDescriptor.CPPTYPE_INT64: "string",
    FieldDescriptor.CPPTYPE_UINT64: "string",
}


class Declarations:
    def __init__(self) -> None:
        self.interfaces: dict[str, str] = {}

    def of_message(self, message: Descriptor) -> str:
        if message.name in WELL_KNOWN:
            return WELL_KNOWN[message.name]
        name = message.full_name.removeprefix(f"{message.file.package}.").replace(".", "")
        if name not in self.interfaces:
            # A message may hold itself.
            self.interfaces[name] = ""
            self.interfaces[name] = " ".join(
                f"{field.json_name}{'?' if field.has_presence else ''}: {self.of_field(field)};"
                for field in message.fields
            )
        return name

    def of_field(self, field: FieldDescriptor) -> str:
        if field.message_type and field.message_type.GetOptions().map_entry:
            return f"Record<string, {self.of_field(field.message_type.fields_by_name['value'])}>"
        if field.message_type:
            single = self.of_message(field.message_type)
        elif field.enum_type:
            single = " | ".join(f'"{value.name}"' for value in field.enum_type.values)
        else:
            single = SCALARS.get(field.cpp_type, "number")
        return f"Array<{single}>" if field.is_repeated else single


def main() -> None:
    types = Declarations()
    types.interfaces["Methods"] = " ".join(
        f"{method.name}: [{types.of_message(method.input_type)}, {types.of_message(method.output_type)}];"
        for method in admin_pb2.DESCRIPTOR.services_by_name["Admin"].methods
    )
    lines = "".join(f"  interface {name} {{ {fields} }}\n" for name, fields in types.interfaces.items())
    TARGET.write_text(f"declare namespace Api {{\n{lines}}}\n")


if __name__ == "__main__":
    main()
