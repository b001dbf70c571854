//! A reader of format 1, written from docs/wire-format.md. It panics at whatever 0.1.0 refuses.

#[derive(Debug)]
pub(super) struct Envelope {
    pub(super) fill_id: i64,
    pub(super) lease_token: i64,
    pub(super) lease_lapses_at: i64,
    pub(super) has_waiters: bool,
    pub(super) generation: i64,
    pub(super) body: Option<Body>,
}

#[derive(Debug)]
pub(super) struct Body {
    pub(super) tag_counter: i64,
    /// Loaded at, due for a refresh at, fresh until, and usable as a stale value until.
    pub(super) times: [i64; 4],
    pub(super) content: Content,
}

/// The fields that are the same whenever one value is written.
#[derive(Debug, PartialEq)]
pub(super) struct Content {
    schema_version: i64,
    codec: i64,
    kind: i64,
    tags: Vec<String>,
    /// Decompressed, since one value has many LZ4 blocks.
    payload: Vec<u8>,
}

struct Reader<'a>(&'a [u8]);

impl<'a> Reader<'a> {
    fn bytes(&mut self, count: usize) -> &'a [u8] {
        self.0.split_off(..count).expect("the envelope ends early")
    }

    fn number(&mut self, width: usize) -> i64 {
        self.bytes(width).iter().fold(0, |number, &byte| number << 8 | i64::from(byte))
    }

    fn sized(&mut self) -> &'a [u8] {
        let length = self.number(4);
        self.bytes(length as usize)
    }
}

impl Envelope {
    pub(super) fn parse(bytes: &[u8]) -> Self {
        let mut reader = Reader(bytes);
        assert_eq!(reader.bytes(4), b"\xffhl\x01", "the magic and the format");
        let [fill_id, lease_token, lease_lapses_at, waiters, generation] =
            [8, 8, 8, 1, 8].map(|width| reader.number(width));
        assert!(waiters <= 1, "the waiters' flag is {waiters}");
        let body = (fill_id != 0).then(|| Body::parse(&mut reader));
        assert_eq!(reader.0, b"", "nothing follows");
        Self { fill_id, lease_token, lease_lapses_at, has_waiters: waiters == 1, generation, body }
    }
}

impl Body {
    fn parse(reader: &mut Reader<'_>) -> Self {
        let [schema_version, codec, kind, tag_counter] =
            [4, 2, 1, 8].map(|width| reader.number(width));
        let times = [8; 4].map(|width| reader.number(width));
        assert!(times.is_sorted(), "the times decrease: {times:?}");
        let tags: Vec<_> = (0..reader.number(4))
            .map(|_| String::from_utf8(reader.sized().to_vec()).unwrap())
            .collect();
        let payload = match (kind, reader.sized()) {
            (0, []) if tags.is_empty() => Vec::new(),
            (1, plain) => plain.to_vec(),
            (2, [a, b, c, d, block @ ..]) => {
                let mut plain = vec![0; u32::from_le_bytes([*a, *b, *c, *d]) as usize];
                let length = lz4_flex::block::decompress_into(block, &mut plain).unwrap();
                assert_eq!(length, plain.len());
                plain
            }
            _ => panic!("kind {kind} is unknown, or an absence has content"),
        };
        Self { tag_counter, times, content: Content { schema_version, codec, kind, tags, payload } }
    }
}
