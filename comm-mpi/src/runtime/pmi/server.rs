//! The process manager's side of PMI-1, for one rank. It does no I/O.
//!
//! A request and its reply are each one line of `name=value` fields, as Flux's RFC 13 describes. Every
//! rank keeps a copy of the job's key-value space, and the ranks swap their new pairs at each barrier.

use std::collections::HashMap;
use std::fmt::Write;

use comm_core::{Error, Result};

/// MPICH reads lines of up to 1,024 bytes, and sets aside the rest for names.
const MAX_MAPPING_BYTES: usize = 600;

/// The most that a rank may put between two barriers. MPICH puts about a thousandth of it.
const MAX_PUT_BYTES: usize = 1 << 20;

/// Gives every rank's record, in rank order. All have one length, which is not 0.
pub type AllGather<'a> = &'a mut dyn FnMut(&[u8]) -> Result<Vec<u8>>;

#[derive(Debug, PartialEq)]
pub enum Response {
    /// A line for the client, with its end.
    Reply(String),
    /// The client asks to be ended, with this exit status.
    Abort(i32),
}

pub struct Server {
    job: String,
    size: usize,
    values: HashMap<String, String>,
    /// What this rank has put since the last barrier: a key, a space and a value on each line.
    unshared: String,
}

impl Server {
    /// `job` is a word that no other job has. Ranks with the same entry in `machine_of` share memory.
    pub fn new(job: String, machine_of: &[usize]) -> Self {
        let values = [("PMI_process_mapping".to_owned(), mapping(machine_of))].into();
        Self { job, size: machine_of.len(), values, unshared: String::new() }
    }

    /// Answers one line. It fails only if a barrier does.
    pub fn respond(&mut self, request: &str, all_gather: AllGather<'_>) -> Result<Response> {
        // A value comes last, and may have spaces.
        let request = request.trim_end_matches('\n');
        let (fields, value) = request.split_once(" value=").unwrap_or((request, ""));
        let field = |name: &str| {
            let mut pairs = fields.split_whitespace().filter_map(|pair| pair.split_once('='));
            pairs.find(|pair| pair.0 == name).map_or("", |pair| pair.1)
        };
        let reply = match field("cmd") {
            "init" => {
                let code = if field("pmi_version") == "1" { 0 } else { -1 };
                format!("response_to_init pmi_version=1 pmi_subversion=1 rc={code}")
            }
            "get_maxes" => "maxes rc=0 kvsname_max=256 keylen_max=64 vallen_max=1024".into(),
            "get_appnum" => "appnum rc=0 appnum=0".into(),
            "get_universe_size" => format!("universe_size rc=0 size={}", self.size),
            "get_my_kvsname" => format!("my_kvsname rc=0 kvsname={}", self.job),
            "put" => {
                _ = writeln!(self.unshared, "{} {value}", field("key"));
                self.values.insert(field("key").into(), value.into());
                "put_result rc=0 msg=success".into()
            }
            "get" => match self.values.get(field("key")) {
                Some(value) => format!("get_result rc=0 msg=success value={value}"),
                None => "get_result rc=-1 msg=key_not_found value=unknown".into(),
            },
            "barrier_in" => self.barrier(all_gather).map(|()| "barrier_out rc=0".into())?,
            "finalize" => "finalize_ack rc=0".into(),
            "abort" => {
                let status = field("exitcode").parse().ok().filter(|code: &i32| code & 0xff != 0);
                return Ok(Response::Abort(status.unwrap_or(1)));
            }
            _ => "error rc=-1 msg=not_supported".into(),
        };
        Ok(Response::Reply(format!("cmd={reply}\n")))
    }

    fn barrier(&mut self, all_gather: AllGather<'_>) -> Result<()> {
        let mut own = std::mem::take(&mut self.unshared).into_bytes();
        let lengths = all_gather(&(own.len() as u64).to_le_bytes())?;
        let longest = lengths.as_chunks().0.iter().map(|&len| u64::from_le_bytes(len)).max();
        match longest.unwrap_or(0) as usize {
            0 => return Ok(()),
            longest @ ..=MAX_PUT_BYTES => own.resize(longest, b'\n'),
            longest => return Err(Error::backend(format!("MPI would share {longest} bytes"))),
        }
        for pairs in all_gather(&own)?.chunks(own.len()).map(String::from_utf8_lossy) {
            let pairs = pairs.lines().filter_map(|line| line.split_once(' '));
            self.values.extend(pairs.map(|(key, value)| (key.into(), value.into())));
        }
        Ok(())
    }
}

/// The layout, as blocks of `(first machine, machines, ranks on each)`. If that is too long, each rank
/// is said to be on a machine of its own, which is always safe.
fn mapping(machine_of: &[usize]) -> String {
    let (mut numbers, mut blocks) = (HashMap::new(), Vec::<[usize; 3]>::new());
    for ranks in machine_of.chunk_by(|a, b| a == b) {
        let next = numbers.len();
        let number = *numbers.entry(ranks[0]).or_insert(next);
        match blocks.last_mut() {
            Some([first, count, each]) if *first + *count == number && *each == ranks.len() => {
                *count += 1;
            }
            _ => blocks.push([number, 1, ranks.len()]),
        }
    }
    let blocks = blocks.iter().map(|[first, count, each]| format!(",({first},{count},{each})"));
    let exact = format!("(vector{})", blocks.collect::<String>());
    let apart = || format!("(vector,(0,{},1))", machine_of.len());
    Some(exact).filter(|exact| exact.len() <= MAX_MAPPING_BYTES).unwrap_or_else(apart)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn ask(server: &mut Server, request: &str, all_gather: AllGather<'_>) -> String {
        match server.respond(request, all_gather).unwrap() {
            Response::Reply(line) => line,
            Response::Abort(status) => format!("{status}\n"),
        }
    }

    #[test]
    fn the_mapping_numbers_machines_in_order_of_appearance() {
        assert_eq!(mapping(&[0, 0, 2, 2]), "(vector,(0,2,2))");
        assert_eq!(mapping(&[0, 0, 0, 3, 3, 5, 5]), "(vector,(0,1,3),(1,2,2))");
        assert_eq!(mapping(&[0, 1, 0, 1, 0]), "(vector,(0,2,1),(0,2,1),(0,1,1))");
        assert_eq!(mapping(&[0, 1].repeat(100)), "(vector,(0,200,1))");
    }

    #[test]
    fn a_barrier_shares_what_each_rank_has_put() {
        let (mut server, other) = (Server::new("job".into(), &[0, 1]), "theirs two words\n");
        let mut rounds = [(other.len() as u64).to_le_bytes().to_vec(), other.into()].into_iter();
        let mut ask = |request| {
            ask(&mut server, request, &mut |own| Ok([own, &rounds.next().unwrap()].concat()))
        };
        assert!(ask("cmd=put kvsname=job key=ours value=a=1\n").contains("rc=0"));
        assert!(ask("cmd=get kvsname=job key=theirs\n").contains("rc=-1"));
        assert_eq!(ask("cmd=barrier_in\n"), "cmd=barrier_out rc=0\n");
        assert!(ask("cmd=get kvsname=job key=theirs\n").ends_with(" value=two words\n"));
        assert!(ask("cmd=get kvsname=job key=ours\n").ends_with(" value=a=1\n"));
        assert!(ask("cmd=init pmi_version=2 pmi_subversion=0\n").contains("rc=-1"));
        assert_eq!(
            [ask("cmd=abort exitcode=3\n"), ask("cmd=abort exitcode=256\n")],
            ["3\n", "1\n"]
        );
    }

    proptest! {
        #![proptest_config(ProptestConfig { failure_persistence: None, ..Default::default() })]

        #[test]
        fn any_line_gets_one_line_whatever_the_peers_share(
            lines in prop::collection::vec("(cmd=(put|get|barrier_in|abort) )?(key=.? )?(value=)?.{0,9}", 0..9),
            noise in prop::collection::vec(prop_oneof![4 => Just(0), 1 => Just(b' '), 1 => any::<u8>()], 1..20),
        ) {
            let mut server = Server::new("job".into(), &[0, 1]);
            let mut all_gather = |own: &[u8]| Ok(noise.iter().copied().cycle().take(2 * own.len()).collect());
            for line in lines {
                if let Ok(Response::Reply(reply)) = server.respond(&line, &mut all_gather) {
                    prop_assert_eq!(reply.find('\n'), Some(reply.len() - 1));
                }
            }
        }
    }
}
