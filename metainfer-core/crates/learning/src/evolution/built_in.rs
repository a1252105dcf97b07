//! [`Roles`] implemented by the built-in learner, which needs no API key and has no cost.

use metainfer_model::{Checkpoint, read_config};
use sha2::{Digest, Sha256};

use super::{Brief, LearnError, Phase, Roles, Work};
use crate::recipe_search::{self, LearnedRecipe, Mismatch, SearchError, SearchProblem};
use crate::reference::Reference;

pub(super) struct BuiltInRoles<'a>(pub(super) &'a Reference);

impl Roles for BuiltInRoles<'_> {
    fn implement(&mut self, brief: &Brief) -> Result<Work, LearnError> {
        let phase = brief.round.phase;
        let (config, _) = read_config(&brief.model)?;
        let problem = SearchProblem {
            config: &config,
            shapes: &Checkpoint::open(&brief.model)?.shapes(),
            dataset: self.0.get_dataset(&brief.stop)?,
            known: &brief.known,
            open_source: phase.open_source(),
            seed: compute_seed(brief),
        };
        let result = match phase {
            Phase::VerifyWithoutOpenSource => recipe_search::rebuild(&problem),
            _ => recipe_search::search(&problem, &brief.stop),
        };
        match result {
            Ok(learned) => {
                Ok(Work::Recipe { toml: learned.recipe.to_toml(), account: describe_result(&learned, phase) })
            }
            Err(SearchError::Stopped) => Err(LearnError::Stopped),
            Err(SearchError::Unmatched(Mismatch { layer, block, cause }, evaluation_count)) => {
                let location = layer.map_or("各层之外".into(), |layer| format!("第 {layer} 层（从 0 数起）"));
                let account = format!(
                    "## 卡在哪里\n\n内置学习器没有找到与参考一致的配方（运行过 {evaluation_count} 种组合）。\n\n\
                     - 位置：{location}\n- 部件：{block}\n- 现象：{cause}\n\n\
                     ## 下一步\n\n对照 transformers 里 `{}` 的这个部件。若配方的选项表达不了它，就要给解码器增加一种通用部件；\
                     若表达得了，可以手写配方放进这个模型的 `drafts/`，学习器会从它出发。",
                    config.model_type()
                );
                let location = layer.map_or(String::new(), |layer| format!("layer {layer}, "));
                // Omits the lists after the colon, which `account` contains.
                let summary = cause.split_once(": ").map_or(&*cause, |(summary, _)| summary);
                Ok(Work::Nothing { cause: format!("{location}{block}: {summary}"), account })
            }
        }
    }
}

/// Varies the search order by machine and by round.
fn compute_seed(brief: &Brief) -> u64 {
    let digest = Sha256::digest(format!("{} {}", brief.machine, brief.round));
    digest.iter().take(8).fold(0, |seed, &byte| seed << 8 | u64::from(byte))
}

fn describe_result(learned: &LearnedRecipe, phase: Phase) -> String {
    let LearnedRecipe { nearest, evaluation_count, matched_count, used, pinned, .. } = learned;
    let method = match (phase, nearest) {
        (Phase::VerifyWithoutOpenSource, _) => "没有搜索，只凭已推送的配方和模型本身重建".into(),
        (_, Some(nearest)) => format!("从最接近的配方 `{nearest}` 出发，试了 {evaluation_count} 种组合"),
        (_, None) => format!("从张量的名字和形状出发，试了 {evaluation_count} 种组合"),
    };
    let format_keys =
        |keys: &[String]| if keys.is_empty() { "无".into() } else { format!("`{}`", keys.join("`、`")) };
    format!(
        "## 怎样得到的\n\n内置学习器{method}。结果在 {matched_count} 个随机孪生小模型上与参考一致。\n\n\
         ## 配置键\n\n- 配方读取的：{}\n- 固定在验证值上的（取别的值就不算覆盖）：{}",
        format_keys(used),
        format_keys(pinned)
    )
}
