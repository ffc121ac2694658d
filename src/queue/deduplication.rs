//! The step that every type of queue puts before a publish while it has a de-duplication window. The ids themselves are
//! kept by whoever carries out its effects.

use super::command::{EnqueueResult, Origin, Publish};
use super::effects::{IdVerdict, QueueEffects};
use crate::message::{Fingerprint, IdCheck, PublishOptions};

#[inline(always)]
pub(super) fn applies(has_window: bool, options: PublishOptions) -> bool {
    has_window && options.id_check != IdCheck::Skip
}

/// Takes the first message off a run, and answers it if the queue is not to have it. Otherwise it returns the message,
/// with the id that the queue must give to [`QueueEffects::take_id`] if it takes the message.
pub(super) fn check_first(
    publish: &mut Publish,
    effects: &mut impl QueueEffects,
) -> Option<(Publish, Option<Fingerprint>)> {
    let first = publish.split_first().expect("a run has a message");
    let id = first.messages.iter().find_map(|message| Fingerprint::in_properties(message.envelope().properties));
    let hears_refusal = first.options.id_check == IdCheck::Strict && !matches!(first.origin, Origin::Channel(_, None));
    match id.map(|id| effects.check_id(id)) {
        None | Some(IdVerdict::New) => return Some((first, id)),
        Some(IdVerdict::Duplicate) => effects.duplicate(first.origin),
        Some(IdVerdict::NoRoom) if hears_refusal => effects.enqueued(first.origin, EnqueueResult::QueueFull),
        // A refusal would lose the message.
        Some(IdVerdict::NoRoom) => return Some((first, None)),
    }
    None
}
