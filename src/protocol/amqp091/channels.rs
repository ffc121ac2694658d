//! A connection's channels, by number.
//!
//! A client may use any number up to 65,535, so they are kept in a sorted list, whose size follows their count.

use super::channel::AmqpChannel;
use crate::client::Channel;

#[derive(Default)]
pub struct Channels {
    list: Vec<(u16, Box<AmqpChannel>)>,
    opened: u32,
}

impl Channels {
    #[inline]
    fn position(&self, number: u16) -> Result<usize, usize> {
        // Most clients count from 1 without gaps.
        let guess = usize::from(number).wrapping_sub(1);
        if self.list.get(guess).is_some_and(|(found, _)| *found == number) { Ok(guess) } else { self.search(number) }
    }

    #[inline(never)]
    fn search(&self, number: u16) -> Result<usize, usize> {
        self.list.binary_search_by_key(&number, |(number, _)| *number)
    }

    #[inline]
    pub fn get(&self, number: u16) -> Option<&AmqpChannel> {
        self.list.get(self.position(number).ok()?).map(|(_, channel)| &**channel)
    }

    #[inline]
    pub fn get_mut(&mut self, number: u16) -> Option<&mut AmqpChannel> {
        let position = self.position(number).ok()?;
        self.list.get_mut(position).map(|(_, channel)| &mut **channel)
    }

    /// The serial for a new channel, which tells it from earlier ones of the same number.
    pub fn next_serial(&mut self) -> u32 {
        self.opened = self.opened.wrapping_add(1);
        self.opened
    }

    pub fn insert(&mut self, channel: Channel) {
        let number = channel.id().number;
        let position = self.position(number).expect_err("there is no channel of that number yet");
        if self.list.capacity() == 0 {
            // Many connections have only one.
            self.list.reserve_exact(1);
        }
        self.list.insert(position, (number, Box::new(AmqpChannel::new(channel))));
    }

    pub fn remove(&mut self, number: u16) {
        self.list.remove(self.position(number).expect("there is a channel of that number"));
    }

    pub fn len(&self) -> usize {
        self.list.len()
    }

    /// The channels in the order of their numbers, from `number` on.
    pub fn iter_from(&self, number: usize) -> impl Iterator<Item = &Channel> {
        let start = self.list.partition_point(|(other, _)| usize::from(*other) < number);
        self.list[start..].iter().map(|(_, channel)| &channel.inner)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Channel> {
        self.iter_from(0)
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut Channel> {
        self.list.iter_mut().map(|(_, channel)| &mut channel.inner)
    }
}
