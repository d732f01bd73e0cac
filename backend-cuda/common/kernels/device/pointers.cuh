// The pointers that records hold. The host knows each of them by the same name.

using Bytes = Ptr<u8>;
using F16s = Ptr<u16>;
using Words = Ptr<u32>;
using Floats = Ptr<f32>;
using Choices = Ptr<struct Choice>;
using Tokens = Ptr<struct Token>;
using Spans = Ptr<struct Span>;
using Batches = Ptr<struct Batch>;
using Ranks = Ptr<struct Rank>;
