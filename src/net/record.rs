//! A stream of bytes as encrypted records. No I/O: the caller brings the reads and the writes.
//!
//! A record is two [Noise](super::noise) messages: its length as a big-endian `u16`, then that many bytes. So a changed
//! length is found at once, as in Lightning's BOLT 8. A message's number is its nonce, so none can be repeated, moved
//! or left out. An impossible length is an *alert*: its sender has received a damaged record.

use std::io::{self, ErrorKind};

use serde::{Deserialize, Serialize};

use super::noise::{Keys, MAX_PLAIN, TAG};

const LENGTH: usize = 2 + TAG;
/// Shorter parts of a write are copied together, up to this many bytes, so that they share a record.
const GATHER: usize = 8 << 10;
/// Records share a write until it has this many bytes.
const BATCH: usize = 32 << 10;
/// The room that a read has beyond what the present message lacks. It covers a next record's length, or small records.
const READ_AHEAD: usize = 2 << 10;

/// Why records can no longer be read. An alert tells the peer the same.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, thiserror::Error)]
pub(crate) enum Damage {
    #[error("an encrypted record was changed, repeated or reordered on its way")]
    Changed,
    /// The stream has ended within a record. A peer that dies can cause that too.
    #[error("an encrypted record was cut short")]
    CutShort,
}

impl Damage {
    /// What `error` says that either end has received.
    pub fn of(error: &io::Error) -> Option<Self> {
        error.get_ref()?.downcast_ref().copied()
    }

    /// The length that stands for it in an alert. No record has that.
    fn alert(self) -> u16 {
        match self {
            Self::Changed => 0,
            Self::CutShort => u16::MAX,
        }
    }
}

impl From<Damage> for io::Error {
    fn from(damage: Damage) -> Self {
        match damage {
            Damage::Changed => Self::new(ErrorKind::InvalidData, damage),
            Damage::CutShort => Self::new(ErrorKind::UnexpectedEof, damage),
        }
    }
}

pub(crate) struct RecordWriter {
    keys: Keys,
    /// Its bytes from `start` to `end` are encrypted, and have not gone.
    records: Vec<u8>,
    start: usize,
    end: usize,
}

impl RecordWriter {
    pub fn new(keys: Keys) -> Self {
        Self { keys, records: Vec::new(), start: 0, end: 0 }
    }

    /// Encrypts the start of `parts`, and returns how many bytes that was. [`flush`](Self::flush) then sends them.
    pub fn push<'a>(&mut self, parts: impl IntoIterator<Item = &'a [u8]>) -> usize {
        let (mut gathered, mut taken) = (Vec::new(), 0);
        for mut part in parts {
            while !part.is_empty() && taken < BATCH {
                let is_long = gathered.is_empty() && part.len() >= GATHER;
                let room = if is_long { MAX_PLAIN } else { GATHER - gathered.len() };
                let piece;
                (piece, part) = part.split_at(room.min(part.len()));
                taken += piece.len();
                if is_long {
                    self.add_record(piece);
                    continue;
                }
                gathered.extend_from_slice(piece);
                if gathered.len() == GATHER {
                    self.add_record(&gathered);
                    gathered.clear();
                }
            }
        }
        if !gathered.is_empty() {
            self.add_record(&gathered);
        }
        taken
    }

    pub fn push_alert(&mut self, damage: Damage) {
        self.add_message(&damage.alert().to_be_bytes());
    }

    fn add_record(&mut self, plain: &[u8]) {
        self.add_message(&(plain.len() as u16).to_be_bytes());
        self.add_message(plain);
    }

    fn add_message(&mut self, plain: &[u8]) {
        let start = self.end;
        self.end += plain.len() + TAG;
        lengthen(&mut self.records, self.end);
        self.keys.encrypt(plain, &mut self.records[start..]);
    }

    /// Passes the records to `write` until all have gone. After an error, such as `WouldBlock`, the next call goes on.
    pub fn flush(&mut self, mut write: impl FnMut(&[u8]) -> io::Result<usize>) -> io::Result<()> {
        while self.start < self.end {
            self.start += write(&self.records[self.start..self.end])?;
        }
        (self.start, self.end) = (0, 0);
        Ok(())
    }

    /// Frees the memory that is not in use.
    pub fn shrink(&mut self) {
        self.records.truncate(self.end);
        self.records.shrink_to_fit();
    }
}

pub(crate) struct RecordReader {
    keys: Keys,
    /// Its bytes from `start` to `end` have arrived, and are still encrypted.
    arrived: Vec<u8>,
    start: usize,
    end: usize,
    /// The present record's length, once that is decrypted.
    len: Option<usize>,
    /// A record for which a read had no room. Its first `taken` bytes have been read.
    plain: Vec<u8>,
    taken: usize,
    damage: Option<Damage>,
}

impl RecordReader {
    pub fn new(keys: Keys) -> Self {
        let (arrived, plain) = Default::default();
        Self { keys, arrived, start: 0, end: 0, len: None, plain, taken: 0, damage: None }
    }

    /// Reads like `source`, whose errors it passes on. It gives only authenticated bytes, and none after a damaged record.
    ///
    /// Unless it fills `into`, it keeps no whole record back. So after a short read the caller may sleep on the socket.
    pub fn read(
        &mut self,
        into: &mut [u8],
        mut source: impl FnMut(&mut [u8]) -> io::Result<usize>,
    ) -> io::Result<usize> {
        loop {
            let count = self.decrypt_into(into);
            if count > 0 || into.is_empty() {
                return Ok(count);
            }
            if let Some(damage) = self.damage {
                return Err(damage.into());
            }
            match source(self.room())? {
                0 if self.end == 0 && self.len.is_none() => return Ok(0),
                0 => self.damage = Some(Damage::CutShort),
                count => self.end += count,
            }
        }
    }

    /// Fills as much of `into` as the whole records allow, and returns how much that is.
    fn decrypt_into(&mut self, into: &mut [u8]) -> usize {
        let mut filled = self.take_plain(into);
        while filled < into.len() && self.damage.is_none() && self.end - self.start >= self.next_message() {
            let message = &self.arrived[self.start..][..self.next_message()];
            self.start += message.len();
            let rest = &mut into[filled..];
            match self.len.take() {
                None => {
                    let mut len = [0; 2];
                    if self.keys.decrypt(message, &mut len) {
                        let len = u16::from_be_bytes(len);
                        self.len = Some(len.into());
                        self.damage =
                            [Damage::Changed, Damage::CutShort].into_iter().find(|of| of.alert() == len);
                    } else {
                        self.damage = Some(Damage::Changed);
                    }
                }
                Some(len) if len <= rest.len() => {
                    if self.keys.decrypt(message, rest) {
                        filled += len;
                    } else {
                        // The ciphertext is copied there before it is checked.
                        rest[..len].fill(0);
                        self.damage = Some(Damage::Changed);
                    }
                }
                Some(len) => {
                    let mut plain = vec![0; len];
                    if self.keys.decrypt(message, &mut plain) {
                        self.plain = plain;
                        filled += self.take_plain(rest);
                    } else {
                        self.damage = Some(Damage::Changed);
                    }
                }
            }
        }
        filled
    }

    fn next_message(&self) -> usize {
        self.len.map_or(LENGTH, |len| len + TAG)
    }

    fn take_plain(&mut self, into: &mut [u8]) -> usize {
        let count = into.len().min(self.plain.len() - self.taken);
        into[..count].copy_from_slice(&self.plain[self.taken..][..count]);
        self.taken += count;
        if self.taken == self.plain.len() {
            (self.plain, self.taken) = (Vec::new(), 0);
        }
        count
    }

    /// Where the next bytes go.
    fn room(&mut self) -> &mut [u8] {
        if self.start > 0 {
            self.arrived.copy_within(self.start..self.end, 0);
            (self.start, self.end) = (0, self.end - self.start);
        }
        let wanted = self.next_message() + READ_AHEAD;
        lengthen(&mut self.arrived, wanted);
        &mut self.arrived[self.end..wanted]
    }

    /// Frees the memory that long records have needed, unless one is on its way.
    pub fn shrink(&mut self) {
        if self.len.is_none() {
            self.arrived.truncate(self.end.max(LENGTH + READ_AHEAD));
            self.arrived.shrink_to_fit();
        }
    }
}

/// Unlike `resize`, this is quick in an unoptimised build too.
fn lengthen(buffer: &mut Vec<u8>, len: usize) {
    if buffer.len() < len {
        let mut longer = vec![0; len];
        longer[..buffer.len()].copy_from_slice(buffer);
        *buffer = longer;
    }
}

#[cfg(test)]
mod tests {
    use std::io::Read;

    use super::*;

    fn is_changed(end: io::Result<usize>) -> bool {
        Damage::of(&end.unwrap_err()) == Some(Damage::Changed)
    }

    /// What goes on the wire for `parts`, which are written together.
    fn written(writer: &mut RecordWriter, parts: &[&[u8]]) -> Vec<u8> {
        let (mut wire, mut slices) =
            (Vec::new(), Vec::from_iter(parts.iter().map(|part| io::IoSlice::new(part))));
        let mut rest = &mut slices[..];
        while !rest.is_empty() {
            let taken = writer.push(rest.iter().map(|part| &**part));
            io::IoSlice::advance_slices(&mut rest, taken);
            writer.flush(|bytes| io::Write::write(&mut wire, &bytes[..bytes.len().min(5000)])).unwrap();
        }
        wire
    }

    /// All that reads of `room` bytes give, and how they end, when `wire` arrives in pieces.
    fn read(keys: Keys, mut wire: &[u8], piece: u64, room: usize) -> (Vec<u8>, io::Result<usize>) {
        let (mut reader, mut into, mut all) = (RecordReader::new(keys), vec![0; room], Vec::new());
        loop {
            match reader.read(&mut into, |room| (&mut wire).take(piece).read(room)) {
                Ok(count @ 1..) => all.extend_from_slice(&into[..count]),
                end => return (all, end),
            }
            reader.shrink();
        }
    }

    /// Three records of three bytes, and the keys that read them.
    fn three_records() -> ([Vec<u8>; 3], Keys) {
        let [near, far] = Keys::pair();
        let mut writer = RecordWriter::new(near);
        ([b"one", b"two", b"six"].map(|word| written(&mut writer, &[word])), far)
    }

    #[test]
    fn bytes_arrive_whatever_the_parts_the_pieces_and_the_room_and_through_several_keys() {
        let lens = [0, 1, 64, GATHER - 1, GATHER, 0, GATHER + 1, 5, MAX_PLAIN, MAX_PLAIN + 1, 3, 200_000];
        let parts = lens.map(|len| Vec::from_iter((0..len).map(|at| ((at + len) % 251) as u8)));
        for (piece, room) in [(7, 100_000), (1 << 20, 33), (3000, 8192), (1 << 20, 1 << 20)] {
            let [near, far] = Keys::pair();
            let wire = written(&mut RecordWriter::new(near), &parts.each_ref().map(Vec::as_slice));
            let (all, end) = read(far, &wire, piece, room);
            assert!(all == parts.concat() && end.unwrap() == 0);
        }
    }

    #[test]
    fn a_short_read_leaves_no_whole_record_behind() {
        let ((records, keys), mut into) = (three_records(), [0; 100]);
        let wire = records.concat();
        let mut wire = &wire[..];
        assert_eq!(RecordReader::new(keys).read(&mut into, |room| wire.read(room)).unwrap(), 9);
    }

    #[test]
    fn any_changed_byte_is_damage_and_any_cut_within_a_record_is_an_error() {
        let len = LENGTH + 3 + TAG;
        for at in 0..3 * len {
            let (whole, (records, keys)) = (&b"onetwosix"[..at / len * 3], three_records());
            let mut wire = records.concat();
            wire[at] ^= 1 << (at % 8);
            let (all, end) = read(keys, &wire, 1000, 2 + at % 3);
            assert!(all == whole && is_changed(end), "byte {at}");

            let (records, keys) = three_records();
            let (all, end) = read(keys, &records.concat()[..at], 1000, 100);
            let expected = if at % len == 0 { Ok(0) } else { Err(Some(Damage::CutShort)) };
            assert_eq!((&all[..], end.map_err(|error| Damage::of(&error))), (whole, expected), "{at} bytes");
        }
    }

    #[test]
    fn an_alert_follows_the_records_before_it_and_tells_the_damage() {
        for damage in [Damage::Changed, Damage::CutShort] {
            let [near, far] = Keys::pair();
            let mut writer = RecordWriter::new(near);
            let mut wire = written(&mut writer, &[b"one"]);
            writer.push_alert(damage);
            writer.flush(|bytes| io::Write::write(&mut wire, bytes)).unwrap();
            let (all, end) = read(far, &wire, 1000, 100);
            assert_eq!((&all[..], Damage::of(&end.unwrap_err())), (&b"one"[..], Some(damage)));
        }
    }

    #[test]
    fn a_record_counts_only_once_in_its_place_its_direction_and_its_connection() {
        for (order, whole) in [([0, 0, 1], "one"), ([1, 0, 2], ""), ([0, 2, 1], "one"), ([0, 1, 1], "onetwo")]
        {
            let (records, keys) = three_records();
            let (all, end) = read(keys, &order.map(|at| &records[at][..]).concat(), 1000, 100);
            assert!(all == whole.as_bytes() && is_changed(end), "{order:?}");
        }
        let ([near, _], [_, other]) = (Keys::pair(), Keys::pair());
        let wire = written(&mut RecordWriter::new(near.clone()), &[b"one"]);
        for keys in [near, other] {
            assert!(is_changed(read(keys, &wire, 1000, 100).1));
        }
    }
}
