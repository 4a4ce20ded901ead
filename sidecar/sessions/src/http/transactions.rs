use axum::Json;
use axum::body::Body;
use axum::extract::State;
use axum::response::{IntoResponse, Response};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde::Deserialize;
use serde_json::json;
use understudy_store::{Error, Op, Path, Revision, limits};

use super::Rejection;
use super::input::{self, Flag, Id};
use super::keys::{Condition, Putting, describe, write};
use crate::{Sessions, Trouble};

/// Room for the largest value in base64.
const MAX_BODY_BYTES: usize = limits::VALUE_BYTES * 3 / 2;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Transaction {
    operations: Vec<Operation>,
}

#[derive(Deserialize)]
#[serde(tag = "op", rename_all = "camelCase", rename_all_fields = "camelCase", deny_unknown_fields)]
enum Operation {
    Put {
        path: String,
        value: Option<String>,
        value_base64: Option<String>,
        if_revision: Option<Revision>,
        #[serde(default)]
        if_absent: bool,
        session: Option<Id>,
        #[serde(default)]
        sequential: bool,
    },
    Delete {
        path: String,
        if_revision: Option<Revision>,
    },
    Check {
        path: String,
        if_revision: Option<Revision>,
    },
}

impl Operation {
    async fn op(self, sessions: &Sessions) -> Result<Op, Rejection> {
        let condition =
            |revision: Option<Revision>| revision.map_or(Condition::None, Condition::At);
        match self {
            Self::Put { value: Some(_), value_base64: Some(_), .. } => {
                Err(Rejection::malformed("give value or valueBase64, not both"))
            }
            Self::Put { if_revision: Some(_), if_absent: true, .. } => {
                Err(Rejection::malformed("give ifRevision or ifAbsent, not both"))
            }
            Self::Put {
                path,
                value,
                value_base64,
                if_revision,
                if_absent,
                session,
                sequential,
            } => {
                let value = match value_base64 {
                    Some(encoded) => BASE64_STANDARD.decode(encoded).map_err(|error| {
                        Rejection::Malformed(format!("valueBase64 is not base64: {error}"))
                    })?,
                    None => value.unwrap_or_default().into(),
                };
                let condition = if if_absent { Condition::Absent } else { condition(if_revision) };
                let putting = Putting { session, sequential: Flag(sequential) };
                putting.op(sessions, (path, value.into()), condition).await
            }
            Self::Delete { path, if_revision } => {
                Path::check(&path)?;
                Ok(Op::Delete { path, expect: condition(if_revision).expect()? })
            }
            Self::Check { path, if_revision } => {
                Ok(Op::Check { path, expect: condition(if_revision).expect()? })
            }
        }
    }
}

pub(super) async fn run(
    State(sessions): State<Sessions>,
    body: Body,
) -> Result<Response, Rejection> {
    let Transaction { operations } = input::json(body, MAX_BODY_BYTES).await?;
    if operations.len() > limits::OPERATIONS {
        return Err(Error::TooManyOperations.into());
    }
    let mut ops = Vec::with_capacity(operations.len());
    for operation in operations {
        ops.push(operation.op(&sessions).await?);
    }
    let written = write(&sessions, ops).await.map_err(|trouble| match trouble {
        Trouble::Refused(failure) => Rejection::Operation(failure),
        trouble => trouble.into(),
    })?;
    let results: Vec<_> = written.iter().map(|it| describe(&it.path, &it.stat)).collect();
    Ok(Json(json!({"results": results})).into_response())
}
