//! A scored prompt gets each of its log-probabilities once, whatever happens around it.

use super::*;
use crate::engine::{PromptScorer, PromptToken};

struct Record(Rc<RefCell<Tokens>>);

impl PromptScorer for Record {
    fn score(&mut self, token: PromptToken) -> Result<()> {
        self.0.borrow_mut().push((token.id, token.logprob.to_bits()));
        Ok(())
    }
}

#[test]
fn scoring_a_reply_gives_the_log_probabilities_that_it_was_generated_with() {
    for states in MODELS {
        let (mut rig, prompt) = (Setup::new(states, 24, 3, 8).start(), text(1, 0..5));
        let (reply, _) = rig.answer(request(&prompt, 70));
        let whole = Vec::from_iter(prompt.iter().copied().chain(reply.iter().map(|token| token.0)));
        let records = [(); 4].map(|()| Rc::<RefCell<Tokens>>::default());
        for (index, record) in records.iter().enumerate() {
            let scorer: Box<dyn PromptScorer> = Box::new(Record(Rc::clone(record)));
            rig.add(Request { scorer: Some(scorer), ..request(&whole, index) });
            rig.step();
        }
        rig.finish();
        records.iter().for_each(|record| assert_eq!(record.borrow()[prompt.len() - 1..], reply));
    }
}
