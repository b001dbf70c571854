//! Cutting a byte stream into whole RESP2 or RESP3 frames.

use tokio::io::AsyncReadExt;
use tokio::net::tcp::OwnedReadHalf;

pub(super) struct Frames {
    source: OwnedReadHalf,
    buffer: Vec<u8>,
    /// Where the unfinished frame begins, how far it is scanned, and how many values it lacks.
    start: usize,
    scanned: usize,
    missing: usize,
    /// Not RESP (TLS, say), so each read counts as a frame.
    opaque: bool,
}

impl Frames {
    pub(super) fn new(source: OwnedReadHalf) -> Self {
        Self { source, buffer: Vec::new(), start: 0, scanned: 0, missing: 1, opaque: false }
    }

    /// The next frame, or `None` once the stream has ended or failed.
    pub(super) async fn next(&mut self) -> Option<Vec<u8>> {
        while self.scan().is_none() {
            self.buffer.drain(..self.start);
            self.scanned -= self.start;
            self.start = 0;
            self.buffer.reserve(16 * 1024);
            let read = self.source.read_buf(&mut self.buffer).await;
            read.ok().filter(|&bytes| bytes > 0)?;
        }
        let frame = self.buffer[self.start..self.scanned].to_vec();
        (self.start, self.missing) = (self.scanned, 1);
        Some(frame)
    }

    /// Advances `scanned`, and returns `Some` if that is the end of a frame.
    fn scan(&mut self) -> Option<()> {
        while self.missing > 0 {
            let rest = &self.buffer[self.scanned..];
            let kind = *rest.first()?;
            self.opaque |= !b"+-:$*_#,(!=%~>".contains(&kind);
            if self.opaque {
                self.scanned = self.buffer.len();
                break;
            }
            let line = rest.windows(2).position(|pair| pair == b"\r\n")?;
            // A null has the length -1, which reads as no length.
            let length = String::from_utf8_lossy(&rest[1..line]).parse().ok();
            let (body, children) = match (kind, length) {
                (b'$' | b'!' | b'=', Some(bytes)) => (bytes + 2, 0),
                (b'*' | b'~' | b'>', Some(items)) => (0, items),
                (b'%', Some(pairs)) => (0, 2 * pairs),
                _ => (0, 0),
            };
            self.scanned += rest.get(..line + 2 + body)?.len();
            self.missing = self.missing + children - 1;
        }
        Some(())
    }
}

/// Whether a connection that opens with this request is a subscription.
pub(super) fn opens_subscription(request: &[u8]) -> bool {
    let words = request.split(|&byte| byte == b'\n').skip(2).step_by(2);
    let words: Vec<_> = words.take(2).map(<[u8]>::to_ascii_uppercase).collect();
    words == [b"HELLO\r".as_slice(), b"3\r"]
        || (words.first()).is_some_and(|name| name.ends_with(b"SUBSCRIBE\r"))
}

/// Whether a frame on a subscription is a published message, and not a reply.
pub(super) fn is_message(frame: &[u8]) -> bool {
    let kind = frame.split(|&byte| byte == b'\n').nth(2);
    matches!(kind, Some(b"message\r" | b"pmessage\r" | b"smessage\r"))
}

/// Whether a published message is one that a link sent to itself, to test its subscription.
pub(super) fn is_heartbeat(message: &[u8]) -> bool {
    let channel = message.split(|&byte| byte == b'\n').nth(4).unwrap_or_default();
    String::from_utf8_lossy(channel).contains(":#heartbeat:")
}
