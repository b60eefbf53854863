"""What `protoc --python_out` makes of bulkhead.proto, from the build's descriptor set."""

from google.protobuf import descriptor_pb2, descriptor_pool
from google.protobuf.internal import builder

from support import program

_files = descriptor_pb2.FileDescriptorSet.FromString(program("bulkhead.desc").read_bytes())
DESCRIPTOR = descriptor_pool.DescriptorPool().AddSerializedFile(_files.file[0].SerializeToString())
builder.BuildTopDescriptorsAndMessages(DESCRIPTOR, __name__, globals())
