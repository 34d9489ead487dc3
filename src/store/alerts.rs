//! The alerts that each Alertmanager sink must repeat.

use redb::{ReadableTable, TableDefinition};

use super::Store;
use crate::model::Alert;

/// From sink and labels to the alert, both as JSON.
const ALERTS: TableDefinition<(&str, &str), &str> = TableDefinition::new("alerts");

impl Store {
    pub fn alerts(&self, sink: &str) -> anyhow::Result<Vec<Alert>> {
        self.write(|transaction| {
            let (table, after) = (transaction.open_table(ALERTS)?, format!("{sink}\0"));
            let rows = table.range((sink, "")..(after.as_str(), ""))?;
            rows.map(|row| Ok(serde_json::from_str(row?.1.value())?)).collect()
        })
    }

    /// Forgets the first, and then keeps the second.
    pub fn save_alerts(&self, sink: &str, over: &[Alert], current: &[Alert]) -> anyhow::Result<()> {
        self.write(|transaction| {
            let mut table = transaction.open_table(ALERTS)?;
            for alert in over {
                table.remove((sink, serde_json::to_string(&alert.labels)?.as_str()))?;
            }
            for alert in current {
                table.insert(
                    (sink, serde_json::to_string(&alert.labels)?.as_str()),
                    alert.to_json().as_str(),
                )?;
            }
            Ok(())
        })
    }

    pub fn keep_alerts_of(&self, is_kept: impl Fn(&str) -> bool) -> anyhow::Result<()> {
        self.write(|transaction| Ok(transaction.open_table(ALERTS)?.retain(|(sink, _), _| is_kept(sink))?))
    }
}
